/* A job is one change to what the daemon serves: the first load, a reload, a load, an unload, a tuning or a
 * client's upload. */
#pragma once

#include "daemon/catalog/change.h"

struct admin_request {
	enum admin_kind {
		ADMIN_START,
		ADMIN_RELOAD,
		ADMIN_LOAD,
		ADMIN_UNLOAD,
		ADMIN_TUNE,
		ADMIN_UPLOAD,
	} kind;

	/* The model or adapter to load, unload or tune. An empty model name selects the only model, or tunes all. */
	struct source_list_entry subject;

	/* These are for an upload, which has no summary. The event loop calls begin() just before the job runs. */
	struct upload *upload;
	void (*begin)(const struct admin_request *request);

	/* These are zero unless a client asked for the job. answer() is called once, on the event loop, with either a
	 * JSON summary or a failure. */
	void (*answer)(const struct admin_request *request, const char *summary, const struct error *failure);
	void *client;
	uint64_t id;
};

struct admin_job {
	TAILQ_ENTRY(admin_job) link;
	struct admin_request request;
	const struct error *abort; /* is set if the job was cancelled while it ran */

	/* admin_job_prepare() sets these. */
	struct change change;
	struct source_list sources; /* holds just the subject */
	struct config config;	    /* what a reload has read */
	char *summary;
	uint64_t serial; /* identifies the weights that an unload removes */
	struct error error;
};

TAILQ_HEAD(admin_jobs, admin_job);

void admin_job_free(struct admin_job *job);

/* Does the slow part of the job. It runs on a pool thread, and meanwhile the event loop must change neither the config
 * nor the catalog's lists. */
int admin_job_prepare(struct admin_job *job, const struct config *config, const struct catalog *catalog,
		      struct error *err);
