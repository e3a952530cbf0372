/* What this machine can do at best, on all its cores and with its widest vectors. Each call is one short sample, to be
 * taken beside whatever it is compared with: on a shared machine both rates move from second to second. */
#pragma once

#include "common/error.h"

struct ceilings;

int ceilings_create(struct ceilings **ret, struct error *err);
void ceilings_destroy(struct ceilings *ceilings);

/* Bytes per second from memory that is not in any cache, by the fastest of several ways to read it. */
double ceilings_read_rate(struct ceilings *ceilings);

/* F32 operations per second, a multiply-add counting as two. */
double ceilings_flop_rate(struct ceilings *ceilings);
