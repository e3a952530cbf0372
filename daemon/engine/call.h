/* Checks a client's call, and turns its names into addresses. Whatever passes is safe to hand to a back end. */
#pragma once

#include "daemon/engine/request.h"

/* Fills in what the request asks for. What it takes or allocates is the request's, also on failure. */
int call_resolve(struct request *request, const Moe__Submit *submit, struct error *err);
