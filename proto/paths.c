#include "proto/paths.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const char *client_socket_path(const char *given)
{
	const char *variable = secure_getenv("MOED_SOCKET");

	return given ? given : variable && *variable ? variable : DEFAULT_SOCKET;
}

struct path admin_socket_beside(const char *client_path)
{
	struct path path;

	snprintf(path.text, sizeof path.text, "%s.admin", client_path);
	return path;
}

struct path admin_socket_apart(const char *client_path)
{
	struct path path = { "" };

	if (strncmp(client_path, CLIENT_SOCKET_FOLDER, strlen(CLIENT_SOCKET_FOLDER)) == 0)
		snprintf(path.text, sizeof path.text, ADMIN_SOCKET_FOLDER "%s",
			 client_path + strlen(CLIENT_SOCKET_FOLDER));
	return path;
}
