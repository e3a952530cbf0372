/* Turns a frame into an action. */
#pragma once

#include "daemon/net/connection.h"

/* Takes over the frame's descriptor. A command that merely fails is refused, and 0 returned; an error means that the
 * client does not speak the protocol and must be dropped. */
int command_handle(struct connection *connection, const struct frame *frame, struct error *err);
