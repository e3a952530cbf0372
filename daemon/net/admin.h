/* Turns an operator's Load, Unload, Reload and Tune commands into jobs for the admin queue. */
#pragma once

#include "daemon/catalog/admin_queue.h"
#include "daemon/net/connection.h"

int admin_command(struct admin_queue *queue, struct connection *connection, const Moe__Command *command,
		  struct error *err);
