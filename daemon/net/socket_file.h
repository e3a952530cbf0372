/* A listening Unix socket, and its file. */
#pragma once

#include <sys/types.h>
#include <sys/un.h>

#include "common/error.h"

struct socket_file {
	int fd; /* The socket, or -1 if it is not open. */
	struct sockaddr_un address;
	ino_t inode; /* The file's inode if this process made it, and otherwise 0. */
};

/* Replaces a socket that a dead daemon left, but never a live one or another kind of file. A group of -1 leaves the
 * daemon's own. */
int socket_file_open(struct socket_file *file, const char *path, mode_t mode, gid_t group, struct error *err);

/* Takes over a socket that was passed in. Closing it will not remove its file. */
int socket_file_adopt(struct socket_file *file, int fd, struct error *err);

void socket_file_close(struct socket_file *file);
