/* Where the sockets are. */
#pragma once

#include <limits.h>

#define CLIENT_SOCKET_FOLDER "/run/moed/"
#define ADMIN_SOCKET_FOLDER "/run/moed-admin/"

/* moe.h publishes these two as MOE_DEFAULT_SOCKET and MOE_DEFAULT_ADMIN_SOCKET. */
#define DEFAULT_SOCKET CLIENT_SOCKET_FOLDER "moed.sock"
#define DEFAULT_ADMIN_SOCKET ADMIN_SOCKET_FOLDER "moed.sock"

struct path {
	char text[PATH_MAX];
};

/* Returns `given` unless that is NULL; then $MOED_SOCKET, or else the default. */
const char *client_socket_path(const char *given);

/* Returns the clients' path with ".admin" appended. */
struct path admin_socket_beside(const char *client_path);

/* Containers are given CLIENT_SOCKET_FOLDER, so the service keeps its admin sockets in ADMIN_SOCKET_FOLDER, under the
 * same names. Returns an empty path for a socket outside CLIENT_SOCKET_FOLDER. */
struct path admin_socket_apart(const char *client_path);
