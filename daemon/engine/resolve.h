/* Checks a client's call, and turns its names into addresses. Whatever passes is safe to hand to a back end. */
#pragma once

#include "daemon/engine/request.h"

/* Fills in the request from the call. The request owns what this references or allocates, even after a failure. */
int request_resolve(struct request *request, const struct layer_call *call, struct error *err);
