/* Turns a Submit command into a call for the executor, and the request's progress and result into replies. */
#pragma once

#include "daemon/net/connection.h"

int submit_command(struct executor *executor, struct connection *connection, uint64_t id, const Moe__Submit *submit,
		   struct error *err);
