/* Where the sockets are. */
#pragma once

#include <limits.h>
#include <stdbool.h>

#define CLIENT_SOCKET_FOLDER "/run/moed/"
#define ADMIN_SOCKET_FOLDER "/run/moed-admin/"

/* moe.h publishes these two as MOE_DEFAULT_SOCKET and MOE_DEFAULT_ADMIN_SOCKET. */
#define DEFAULT_SOCKET CLIENT_SOCKET_FOLDER "moed.sock"
#define DEFAULT_ADMIN_SOCKET ADMIN_SOCKET_FOLDER "moed.sock"

struct path {
	char text[PATH_MAX];
};

/* The given one unless that is NULL; then $MOED_SOCKET, or else the default. */
const char *client_socket_path(const char *given);

/* PATH.admin. */
struct path admin_socket_beside(const char *client_path);

/* Containers are given the default folder, so the service's admin sockets are in a twin of it. Empty for a socket
 * outside that folder. */
struct path admin_socket_apart(const char *client_path);
