/* What the parts of `moectl doctor` share. */
#pragma once

#include "client/moectl/session.h"

enum severity {
	SEVERITY_OK,
	SEVERITY_WARNING, /* clients work, but something is slower or less safe than it could be */
	SEVERITY_PROBLEM,
};

struct examination {
	const struct globals *globals;
	json_object *findings;
	unsigned problems;
	char daemon_gpu[64]; /* the UUID of the daemon's GPU; empty if the daemon is on the CPU, or did not say */
};

/* `remedy` is NULL only with SEVERITY_OK. */
void add_finding(struct examination *examination, const char *check, enum severity severity, const char *remedy,
		 const char *format, ...) __attribute__((format(printf, 5, 6)));

#define add_ok(examination, check, ...) add_finding(examination, check, SEVERITY_OK, NULL, __VA_ARGS__)

/* Returns whether this user can reach the clients' socket. */
bool examine_sockets(struct examination *examination);

void examine_daemon(struct examination *examination);
void examine_gpus(struct examination *examination);
