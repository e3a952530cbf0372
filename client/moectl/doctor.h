/* What the parts of `moectl doctor` share. */
#pragma once

#include "client/moectl/session.h"

enum verdict {
	VERDICT_OK,
	VERDICT_WARNING, /* clients work, but something is slower or less safe than it could be */
	VERDICT_PROBLEM,
};

struct examination {
	const struct globals *globals;
	json_object *findings;
	unsigned problems;
	char daemon_gpu[64]; /* its UUID; empty if it is on the CPU, or unknown */
};

/* `remedy` is NULL only with VERDICT_OK. */
void find(struct examination *examination, const char *check, enum verdict verdict, const char *remedy,
	  const char *format, ...) __attribute__((format(printf, 5, 6)));

#define find_ok(examination, check, ...) find(examination, check, VERDICT_OK, NULL, __VA_ARGS__)

/* Returns whether this user can reach the clients' socket. */
bool examine_sockets(struct examination *examination);

void examine_daemon(struct examination *examination);
void examine_gpus(struct examination *examination);
