/* Closes descriptors that came from clients, on a thread of its own. The last close of a socket can linger, that of a
 * file can wait for a FUSE server, and that of a memfd frees all of its pages. */
#pragma once

#include "common/error.h"

/* Starts the thread. A process has only one. */
int closer_start(struct error *err);

/* Tells the thread to end, and does not wait for that. */
void closer_stop(void);

/* Takes over the descriptor, and closes it on that thread. */
void close_later(int fd);
