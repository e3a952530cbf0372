#include "client/moectl/session.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/util.h"

#define RETRY_US 10000

const char *const buffer_kinds[] = { "host", "cuda-ipc", "cuda-vmm", NULL };

int session_open(struct session *session, const struct globals *globals, struct error *err)
{
	int r = moe_connect(globals->socket, NULL, &session->client, MOE_ERROR(err));
	if (r < 0)
		return r;
	r = moe_model_open(session->client, globals->model, &session->model, MOE_ERROR(err));
	if (r < 0)
		moe_disconnect(session->client);
	return r;
}

bool is_not_ready(int r)
{
	return r == -ENOENT || r == -ECONNREFUSED || r == -ECONNRESET || r == -ETIMEDOUT;
}

int connect_within(const struct globals *globals, double seconds, struct moe_client **ret, struct error *err)
{
	const uint64_t deadline = now_ns() + (uint64_t)(seconds * NS_PER_S);

	for (;; usleep(RETRY_US)) {
		/* Even 0 seconds leave a ready daemon the time to answer. */
		uint64_t left_ms = MAX((deadline - MIN(now_ns(), deadline)) / NS_PER_MS, 250);
		struct moe_connect_options options = { sizeof options, (int32_t)left_ms };

		int r = moe_connect(globals->socket, &options, ret, MOE_ERROR(err));
		if (!is_not_ready(r) || now_ns() >= deadline)
			return r;
	}
}

int check_model(const struct globals *globals, struct moe_client *client, struct error *err)
{
	struct moe_model *model;

	int r = globals->model ? moe_model_open(client, globals->model, &model, MOE_ERROR(err)) : 0;
	if (r < 0)
		moe_disconnect(client);
	return r;
}

struct path find_admin_socket(const struct globals *globals)
{
	const char *given = globals->admin_socket ? globals->admin_socket : getenv("MOED_ADMIN_SOCKET");
	const char *clients = client_socket_path(globals->socket);
	struct path path = admin_socket_beside(clients), apart = admin_socket_apart(clients);

	if (given && *given)
		snprintf(path.text, sizeof path.text, "%s", given);
	else if (*apart.text && access(path.text, F_OK) < 0)
		path = apart;
	return path;
}

int connect_to_admin(const struct globals *globals, int32_t timeout_ms, struct moe_client **ret, struct error *err)
{
	const struct moe_connect_options options = { sizeof options, timeout_ms };

	int r = moe_connect(find_admin_socket(globals).text, &options, ret, MOE_ERROR(err));
	if (r == -EACCES)
		error_format(err, r, "only root and the daemon's user may use the admin socket %s; try sudo",
			     find_admin_socket(globals).text);
	else if (r == -ENOENT)
		error_append(err, "; this command needs the admin socket, which --admin-socket names");
	return r;
}

int connect_as_operator(const struct globals *globals, struct moe_client **ret, struct error *err)
{
	int r = connect_to_admin(globals, 0, ret, err);

	if (r < 0 && r != -ETIMEDOUT && !globals->admin_socket) /* a timeout is a daemon that is still loading */
		r = moe_connect(globals->socket, NULL, ret, MOE_ERROR(err));
	return r < 0 ? r : check_model(globals, *ret, err);
}

int query_document(const struct globals *globals, enum moe_topic topic, json_object **ret, struct error *err)
{
	struct moe_client *client;
	char *json;

	int r = connect_as_operator(globals, &client, err);
	if (r < 0)
		return r;
	r = moe_query(client, topic, &json, MOE_ERROR(err));
	moe_disconnect(client);
	return r < 0 ? r : document_parse(json, globals->model, ret, err);
}
