/* Turns a frame into an action. A handler that returns 0 has answered its command, or will. */
#pragma once

#include "daemon/net/connection.h"

/* Takes over the frame's descriptor. A command that merely fails is refused, and 0 returned; an error means that the
 * client does not speak the protocol and must be dropped. */
int command_handle(struct connection *connection, const struct frame *frame, struct error *err);

/* These handle Submit, and an operator's Load, Unload, Reload and Tune. */
int submit_command(struct connection *connection, uint64_t id, const Moe__Submit *submit, struct error *err);
int admin_command(struct connection *connection, const Moe__Command *command, struct error *err);

/* Handles the commands of direct mode. lend_close() ends all that they have begun. */
int lend_command(struct connection *connection, const Moe__Command *command, struct error *err);
void lend_close(struct connection *connection);

/* Handles the commands of stream-ordered calls. */
int mailbox_command(struct connection *connection, const Moe__Command *command, struct error *err);
