/* What the commands that talk to a daemon have in common. */
#pragma once

#include <moe.h>

#include "client/moectl/document.h"
#include "proto/paths.h"

/* The variable gets an enum moe_buffer_kind, less MOE_BUFFER_HOST. */
#define BUFFERS_FLAG(variable)                                                                                         \
	{                                                                                                              \
		"buffers", "KIND", "host (the default), cuda-ipc or cuda-vmm", .integer = (variable),                  \
									       .choices = buffer_kinds                 \
	}

extern const char *const buffer_kinds[];

struct session {
	struct moe_client *client;
	struct moe_model *model;
};

/* Connects and opens the model. Release it with moe_disconnect(session->client). */
int session_open(struct session *session, const struct globals *globals, struct error *err);

/* Says whether connecting failed because the daemon is absent, stopping or still loading. */
bool is_not_ready(int r);

/* Tries to connect for as long as the daemon is not ready, up to a time. */
int connect_within(const struct globals *globals, double seconds, struct moe_client **ret, struct error *err);

/* With --model, a daemon that lacks that model is an error, and the client is then disconnected. */
int check_model(const struct globals *globals, struct moe_client *client, struct error *err);

/* Returns the admin socket that the user named, or else the one that goes with the clients' socket. */
struct path find_admin_socket(const struct globals *globals);

int connect_to_admin(const struct globals *globals, int32_t timeout_ms, struct moe_client **ret, struct error *err);

/* Connects through the admin socket if this user may, or else as a client, and checks the model. */
int connect_as_operator(const struct globals *globals, struct moe_client **ret, struct error *err);

/* Asks the daemon for a topic, as an operator. With --model, other models are left out. *ret starts as NULL. */
int query_document(const struct globals *globals, enum moe_topic topic, json_object **ret, struct error *err);
