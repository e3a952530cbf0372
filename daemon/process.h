/* Sets up what the daemon's process needs around its event loop: standard streams, limits and signals. */
#pragma once

#include "daemon/net/listener.h"

/* Opens /dev/null for each standard stream that is closed, or a socket would get its number. Call this first. */
void process_fill_standard_streams(void);

/* Raises the soft limit on open files to the hard limit. Each client costs a descriptor, and the usual soft limit of
 * 1024 exists only for select(). */
void process_raise_file_limit(void);

/* libuv starts the threads of its pool with the first work that is queued, and aborts if it cannot. This fails if they
 * could not start. Call it after all other threads have started, and before any work is queued. */
int process_check_thread_pool(struct error *err);

/* Handles signals while no event loop does. SIGTERM and SIGINT then remove the socket files and exit with
 * `status`, even if a driver is hanging. SIGHUP and SIGPIPE are ignored. */
void process_exit_on_signal(int status);

/* Opens the process's listeners, in such a way that a signal can leave no socket file behind. Close them with
 * listeners_close(). */
int process_listen(const struct config *config, struct listeners **ret, struct error *err);
