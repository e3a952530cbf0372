#include "client/ggml/session.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "client/ggml/call.h"
#include "client/ggml/names.h"
#include "client/ggml/report.h"
#include "common/json_reader.h"
#include "common/util.h"

#define TIMEOUT_VARIABLE "MOED_RECONNECT_TIMEOUT"
#define DEFAULT_TIMEOUT_S 30
#define RETRY_US 50000

/* ---- Finding the model ---- */

/* A model that differs gives -ENOENT, and the difference is added to the list. */
static int try_model(struct session *session, const char *name, struct name_list *differences, struct error *err)
{
	int r = moe_model_open(session->client, name, &session->model, MOE_ERROR(err));
	if (r == 0)
		r = held_compare(session->experts, session->model, err);
	if (r == -ENOENT) {
		if (session->model)
			error_prefix(err, "%s", name);
		name_list_add(differences, err->message);
		moe_model_close(session->model);
		session->model = NULL;
	}
	return r;
}

static int try_every_model(struct session *session, struct name_list *differences, struct error *err)
{
	char *text;

	int r = moe_query(session->client, MOE_TOPIC_MODELS, &text, MOE_ERROR(err));
	if (r < 0)
		return r;

	json_object *document = json_tokener_parse(text), *models = json_object_object_get(document, "models");
	r = document ? -ENOENT : error_no_memory(err);
	for (size_t i = 0; r == -ENOENT && i < json_length(models); i++) {
		json_object *name = json_object_object_get(json_object_array_get_idx(models, i), "name");

		r = try_model(session, json_text(name), differences, err);
	}
	json_object_put(document);
	free(text);
	return r;
}

static int find_model(struct session *session, struct error *err)
{
	const char *name = getenv(MODEL_VARIABLE);
	struct name_list differences = { "" };

	int r = name && *name ? try_model(session, name, &differences, err)
			      : try_every_model(session, &differences, err);
	if (r == -ENOENT)
		return error_set(err, r, "the daemon and llama.cpp must load the same GGUF file (%s)",
				 *differences.text ? differences.text : "the daemon has no model");
	return r;
}

void session_detach(struct session *session)
{
	moe_disconnect(session->client);
	*session = (struct session){ session->threads };
}

static int attach_once(struct session *session, const struct held_experts *experts, struct error *err)
{
	if (session->experts == experts)
		return 0;
	session_detach(session);
	session->experts = experts;

	int r = moe_connect(NULL, NULL, &session->client, MOE_ERROR(err));
	return r < 0 ? r : find_model(session, err);
}

/* ---- Trying again ---- */

static bool may_pass(const struct error *err)
{
	return err->reason == REASON_NO_DAEMON || err->code == -ECONNRESET || err->code == -ESHUTDOWN ||
	       err->code == -ENOTRECOVERABLE || err->code == -ETIMEDOUT || err->code == -ESTALE || err->code == -EAGAIN;
}

static uint64_t timeout_ns(void)
{
	const char *text = getenv(TIMEOUT_VARIABLE);
	char *end;

	if (!text || !*text)
		return DEFAULT_TIMEOUT_S * NS_PER_S;
	const double seconds = strtod(text, &end);
	if (*end || !(seconds >= 0 && seconds <= 1e9))
		report_and_exit(TIMEOUT_VARIABLE " is %s, but must be a number of seconds", text);
	return (uint64_t)(seconds * NS_PER_S);
}

/* A daemon that is still loading gives -ETIMEDOUT, and may take as long as it needs. `block` may be NULL. */
static int run_with_retries(struct session *session, const struct held_experts *experts, const struct block *block,
			    struct error *err)
{
	for (uint64_t deadline = NEVER;; usleep(RETRY_US)) {
		int r = attach_once(session, experts, err);
		if (r == 0 && block && session->threads.size)
			r = moe_direct_configure(session->client, &session->threads, MOE_ERROR(err));
		if (r == 0 && block)
			r = call_experts(session, block, err);
		if (r == 0)
			return 0;

		session_detach(session);
		if (!may_pass(err) || (r != -ETIMEDOUT && now_ns() >= deadline))
			return r;
		if (deadline == NEVER) {
			report("%s; trying again", err->message);
			deadline = now_ns() + timeout_ns();
		}
	}
}

int session_attach(struct session *session, const struct held_experts *experts, struct error *err)
{
	return run_with_retries(session, experts, NULL, err);
}

int session_run(struct session *session, const struct block *block, struct error *err)
{
	return run_with_retries(session, block->model, block, err);
}
