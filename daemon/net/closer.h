/* Closes descriptors that came from clients, on a thread of its own. The last close of a socket can linger, that of a
 * file can wait for a FUSE server, and that of a memfd frees all of its pages. */
#pragma once

#include "common/error.h"

/* A process has only one such thread. */
int closer_start(struct error *err);

/* This does not wait for the thread to end. */
void closer_stop(void);

/* Takes over the descriptor. */
void close_later(int fd);
