#include "tests/bench/subject.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/util.h"
#include "tests/kernels/random_layer.h"
#include "tests/support/synth.h"

static int from_libmoe(int r, const struct moe_error *cause, struct error *err)
{
	return r < 0 ? error_set(err, r, "%s", cause->message) : 0;
}

static int start_daemon(struct subject *subject, const struct subject_options *options, struct error *err)
{
	const char *arguments[9 + 2 * SUBJECT_MAX_ADAPTERS] = {
		"--model",	 subject->checkpoint,
		"--device",	 "cpu",
		"--activations", options->activations ? options->activations : "exact",
		"--direct",	 options->direct ? "cpu" : "none",
	};
	char folders[SUBJECT_MAX_ADAPTERS][sizeof subject->folder + 16], layers[16];
	struct test_daemon daemon;

	snprintf(layers, sizeof layers, "%u", MAX(options->layers, 1));
	snprintf(subject->checkpoint, sizeof subject->checkpoint, "%s%s", subject->folder,
		 isupper(*options->format) ? "/model.gguf" : "");

	int r = test_synth((const char *[]){ "--shape", options->shape, "--format", options->format, "--layers", layers,
					     subject->checkpoint, NULL },
			   err);
	for (uint32_t i = 0; r == 0 && i < options->n_adapters; i++) {
		snprintf(folders[i], sizeof folders[i], "%s/%u", subject->folder, i);
		arguments[8 + 2 * i] = "--adapter";
		arguments[9 + 2 * i] = folders[i];
		r = test_synth((const char *[]){ "--shape", options->shape, "--format", "f32", "--lora", "16", "--seed",
						 basename(folders[i]), folders[i], NULL },
			       err);
	}
	if (r == 0)
		r = test_daemon_start(&daemon, arguments, err);
	if (r == 0)
		subject->daemon = daemon;
	return r;
}

static int connect_client(struct subject *subject, struct moe_error *err)
{
	int r = moe_connect(subject->daemon.socket, NULL, &subject->client, err);
	if (r == 0)
		r = moe_model_open(subject->client, NULL, &subject->model, err);
	if (r < 0)
		return r;
	subject->layer = moe_model_layer(subject->model, moe_model_describe(subject->model)->layer_numbers[0]);

	size_t values = (size_t)subject->max_rows * subject->layer->hidden;
	size_t slots = (size_t)subject->max_rows * subject->layer->top_k;

	r = moe_buffer_create(subject->client, MOE_BUFFER_HOST, 2 * values * sizeof(uint16_t) + slots * sizeof(int32_t),
			      &subject->buffer, err);
	if (r < 0)
		return r;
	subject->x = moe_buffer_data(subject->buffer);
	subject->y = subject->x + values;
	subject->ids = (int32_t *)(subject->y + values);
	return 0;
}

int subject_open(struct subject *subject, struct subject_options options, struct error *err)
{
	const char *parent = getenv("TMPDIR");
	struct moe_error cause;

	*subject = (struct subject){ .max_rows = options.max_rows };
	snprintf(subject->folder, sizeof subject->folder, "%s/moed-bench-XXXXXX", parent ? parent : "/tmp");
	if (!mkdtemp(subject->folder)) {
		int r = error_errno(err, "cannot make %s", subject->folder);

		subject->folder[0] = '\0';
		return r;
	}

	int r = start_daemon(subject, &options, err);
	if (r < 0)
		return r;
	r = connect_client(subject, &cause);
	for (uint32_t i = 0; r == 0 && i < options.n_adapters; i++) {
		subject->ranges[i] = (struct moe_adapter_range){ NULL, i, 1 };
		r = moe_adapter_open(subject->model, (char[]){ (char)('0' + i), 0 }, &subject->ranges[i].adapter,
				     &cause);
	}
	return from_libmoe(r, &cause, err);
}

void subject_close(struct subject *subject)
{
	if (subject->client)
		moe_disconnect(subject->client);
	if (subject->daemon.pid)
		test_daemon_stop(&subject->daemon);
	if (subject->folder[0])
		test_remove_folder(subject->folder);
}

void subject_draw_tokens(struct subject *subject, uint32_t rows)
{
	for (size_t i = 0; i < (size_t)rows * subject->layer->hidden; i++) {
		float value;

		random_fill(&value, 1, 1, &subject->random);
		subject->x[i] = f32_to_bf16(value);
	}
}

static struct moe_tensor tensor_at(const struct subject *subject, const void *data, enum moe_dtype dtype)
{
	return (struct moe_tensor){ subject->buffer, (const char *)data - (const char *)subject->x, .dtype = dtype };
}

int subject_run(struct subject *subject, uint32_t rows, double *ret_seconds, struct error *err)
{
	struct moe_call call = {
		.size = sizeof call,
		.op = MOE_OP_LAYER,
		.model = subject->model,
		.layer = subject->layer->number,
		.rows = rows,
		.x = tensor_at(subject, subject->x, MOE_BF16),
		.y = tensor_at(subject, subject->y, MOE_BF16),
		.ids = tensor_at(subject, subject->ids, MOE_I32),
		.adapter_ranges = subject->ranges,
		.n_adapter_ranges = subject->n_ranges,
	};
	struct moe_error cause;
	uint64_t start = now_ns();
	int r = moe_run(subject->client, &call, &cause);

	*ret_seconds = (double)(now_ns() - start) / NS_PER_S;
	return from_libmoe(r, &cause, err);
}
