#include "tests/bundle/trip.h"

#include <stdio.h>
#include <stdlib.h>

#include "checkpoint/checkpoint.h"
#include "common/util.h"
#include "tests/kernels/random_layer.h"

bool trip_options_parse(int argc, char **argv, struct trip_options *ret)
{
	const bool quick = argc > 1 && strcmp(argv[1], "--quick") == 0;

	if (argc != 3 + quick) {
		fprintf(stderr, "usage: %s [--quick] TACTIC MODEL_DIR\n", program_invocation_short_name);
		return false;
	}
	*ret = (struct trip_options){ quick, argv[argc - 2], argv[argc - 1] };
	return true;
}

int start_daemon(struct test_daemon *daemon, const struct trip_options *options, struct error *err)
{
	const char *flags[] = { "--device", "cuda", "--tactic", options->tactic, "--model", options->folder,
				"--direct", "all",  NULL };

	return test_daemon_start(daemon, flags, err);
}

int bench_load(struct bench *b, const struct trip_options *options, bool weights)
{
	const struct backend_options wanted = { .max_rows = MAX_TOKENS, .tactic = options->tactic };
	struct checkpoint *checkpoint;
	struct checkpoint_layer *layer;

	if (weights && (cuda_backend_open(&wanted, &b->backend, &b->err) < 0 ||
			b->backend->ops->open_context(b->backend, &b->context, &b->err) < 0))
		return -1;
	if (checkpoint_open(options->folder, &checkpoint, &b->err) < 0)
		return -1;
	b->layer_number = model_config_layers(checkpoint_config(checkpoint), &(size_t){ 0 })[0];
	int r = checkpoint_layer_open_as(checkpoint, b->layer_number, LAYER_EXACT, &layer, &b->err);
	if (r == 0) {
		const struct layer_desc *desc = &layer->desc;
		b->hidden = desc->hidden;
		b->top_k = desc->router.top_k;
		if (b->hidden % 2)
			r = error_set(&b->err, -EINVAL, "the client's kernel needs an even hidden size");
		else if (weights)
			r = backend_load(b->backend, b->context, desc, &b->layer, &b->err);
		checkpoint_layer_close(layer);
	}
	checkpoint_close(checkpoint);
	return r;
}

int bench_make_inputs(struct bench *b)
{
	const size_t bytes = tensor_bytes(b, MAX_TOKENS), values = (size_t)MAX_TOKENS * b->hidden;
	uint64_t seed = 1;

	if (probe_open(&b->probe, &b->err) < 0 ||
	    CUDA_CALL(&b->err, StreamCreate, &b->stream, CU_STREAM_NON_BLOCKING) < 0 ||
	    CUDA_CALL(&b->err, MemAlloc, &b->inputs, SLOTS * bytes) < 0 ||
	    CUDA_CALL(&b->err, MemAlloc, &b->own, (SLOTS + 1) * bytes) < 0)
		return -1;

	float *wide = malloc(values * sizeof *wide);
	b->expected = malloc(bytes);
	b->got = malloc(bytes);
	int r = wide && b->expected && b->got ? 0 : error_no_memory(&b->err);
	for (size_t slot = 0; r == 0 && slot < SLOTS; slot++) {
		random_fill(wide, values, 1, &seed);
		dtype_from_f32(b->got, DTYPE_BF16, wide, values);
		r = CUDA_CALL(&b->err, MemcpyHtoDAsync, b->inputs + slot * bytes, b->got, bytes, b->stream);
	}
	free(wide);
	return r;
}

int bench_connect(struct bench *b, const char *socket)
{
	struct moe_error err;

	if (moe_connect(socket, NULL, &b->client, &err) < 0 || moe_model_open(b->client, NULL, &b->model, &err) < 0)
		return error_set(&b->err, err.code, "%s", err.message);
	return 0;
}

void bench_finish(struct bench *b)
{
	if (b->client)
		moe_disconnect(b->client);
	backend_unload(b->backend, b->layer);
	backend_close(b->backend, b->context);
	free(b->expected);
	free(b->got);
}

struct moe_call way_call(const struct bench *b, const struct way *way, size_t slot)
{
	const size_t bytes = tensor_bytes(b, way->tokens);

	return (struct moe_call){
		.size = sizeof(struct moe_call),
		.op = MOE_OP_LAYER,
		.model = b->model,
		.layer = b->layer_number,
		.rows = way->tokens,
		.x = { way->buffer, slot * bytes, .dtype = MOE_BF16 },
		.y = { way->buffer, SLOTS * bytes, .dtype = MOE_BF16 },
		.ready = way->prelude == EVENT ? b->event : NULL,
	};
}

struct segment way_segment(const struct bench *b, const struct way *way, size_t slot)
{
	const size_t bytes = tensor_bytes(b, way->tokens);

	return (struct segment){
		.op = OP_LAYER,
		.rows = way->tokens,
		.top_k = b->top_k,
		.x = { DTYPE_BF16, way->memory + slot * bytes, tensor_bytes(b, 1) },
		.y = { DTYPE_BF16, way->memory + SLOTS * bytes, tensor_bytes(b, 1) },
	};
}

int way_make_requests(struct bench *b, struct way *way)
{
	struct moe_error err;
	int r = 0;

	if (way->prelude == EVENT && !b->event)
		r = moe_event_create(b->client, &b->event, &err);
	for (size_t slot = 0; r == 0 && slot < SLOTS; slot++) {
		const struct moe_call call = way_call(b, way, slot);

		r = moe_request_create(b->client, &call, &way->requests[slot], &err);
	}
	return r < 0 ? error_set(&b->err, r, "%s", err.message) : 0;
}

void way_free_requests(struct way *way)
{
	for (size_t slot = 0; slot < SLOTS && way->requests[slot]; slot++)
		moe_request_free(way->requests[slot]);
	memset(way->requests, 0, sizeof way->requests);
}

int write_input(struct bench *b, const struct way *way, size_t slot)
{
	const size_t bytes = tensor_bytes(b, way->tokens);
	const struct probe_args copy = { way->memory + slot * bytes, b->inputs + slot * bytes,
					 bytes / sizeof(uint32_t) };

	return cuda_check(probe_launch(b->probe, copy, b->stream), "the client's kernel", &b->err);
}

static int run_here(struct bench *b, const struct way *way, size_t slot, uint64_t *ret_layer_ns)
{
	struct segment segment = way_segment(b, way, slot);

	uint64_t start = now_ns();
	int r = context_run(b->context, b->layer, &segment, 1, &b->err);
	*ret_layer_ns = now_ns() - start;
	return r;
}

static int run_in_daemon(struct bench *b, struct moe_request *request, uint64_t *ret_layer_ns)
{
	struct moe_error err;

	if (moe_submit(request, &err) < 0 || moe_wait(request, MOE_FOREVER, &err) < 0)
		return error_set(&b->err, err.code, "%s", err.message);
	*ret_layer_ns = moe_request_result(request)->compute_ns;
	return 0;
}

int trip(struct bench *b, const struct way *way, size_t slot, uint64_t *ret_layer_ns)
{
	struct moe_error err;

	if (way->prelude != IDLE && write_input(b, way, slot) < 0)
		return -1;
	if (way->prelude == SYNCHRONISE && CUDA_CALL(&b->err, StreamSynchronize, b->stream) < 0)
		return -1;
	if (way->prelude == EVENT && moe_event_record(b->event, b->stream, &err) < 0)
		return error_set(&b->err, err.code, "%s", err.message);
	return way->buffer ? run_in_daemon(b, way->requests[slot], ret_layer_ns) : run_here(b, way, slot, ret_layer_ns);
}
