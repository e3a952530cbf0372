/* Graphs of stream-ordered calls, replayed with new inputs. */
#include <glob.h>
#include <limits.h>
#include <unistd.h>

#include "tests/e2e/stream.h"
#include "tests/support/synth.h"

#define DEEP_LAYERS 48
#define LONG_TEST_TIMEOUT_S 3600

/* A graph that, for each layer, copies its input in, runs it and copies its output out. All layers use the same x and
 * y, so anything that runs out of order gives wrong bits. */
struct step {
	struct streamer *streamer;
	struct moe_call call;
	unsigned layers, replays;
	size_t bytes; /* of one layer's input, and of its output */
	CUgraphExec graph;
	atomic_uint *has_posted;   /* The first call has been posted. */
	char *inputs, *outputs;	   /* [layers][bytes], pinned */
	char *all_inputs, *wanted; /* [layers][replays][bytes] */
};

static uint32_t layer_number(const struct step *step, unsigned i)
{
	return i % moe_model_describe(step->call.model)->n_layers;
}

static char *part_of(const struct step *step, char *all, unsigned layer, unsigned replay)
{
	return all + ((size_t)layer * step->replays + replay) * step->bytes;
}

/* A row's bits do not depend on its batch, so one call through the socket serves for all replays of a layer. */
static void record_outputs(struct step *step)
{
	const size_t layer_bytes = step->replays * step->bytes;
	struct moe_client *client = step->streamer->peer->client;
	struct moe_call call = step->call;

	step->all_inputs = scratch(step->layers * layer_bytes);
	step->wanted = scratch(step->layers * layer_bytes);
	for (size_t i = 0; i < step->layers * layer_bytes / sizeof(float); i++)
		((float *)(void *)step->all_inputs)[i] = (float)(2 * drand48() - 1);

	assert_ok(moe_buffer_create(client, MOE_BUFFER_HOST, layer_bytes, &call.x.buffer, &err));
	call.y = call.x;
	call.rows *= step->replays;
	for (unsigned i = 0; i < step->layers; i++) {
		call.layer = layer_number(step, i);
		assert_ok(moe_buffer_write(call.x.buffer, 0, part_of(step, step->all_inputs, i, 0), layer_bytes, &err));
		assert_ok(moe_run(client, &call, &err));
		assert_ok(moe_buffer_read(call.y.buffer, 0, part_of(step, step->wanted, i, 0), layer_bytes, &err));
	}
}

static void capture_step(struct step *step)
{
	struct streamer *streamer = step->streamer;
	const CUdeviceptr x = (CUdeviceptr)moe_buffer_data(step->call.x.buffer), y = x + step->bytes;
	uint32_t *ids = scratch(step->layers * sizeof *ids);

	for (unsigned i = 0; i < step->layers; i++) {
		step->call.layer = layer_number(step, i);
		ids[i] = prepare_call(streamer, &step->call);
	}
	begin_capture(streamer);
	for (unsigned i = 0; i < step->layers; i++) {
		assert_cuda(MemcpyHtoDAsync, x, step->inputs + i * step->bytes, step->bytes, streamer->stream);
		assert_ok(moe_enqueue(streamer->mailbox, ids[i], streamer->stream, &err));
		if (i == 0)
			assert_cuda(MemsetD8Async, (CUdeviceptr)step->has_posted, 1, 1, streamer->stream);
		assert_ok(moe_join(streamer->mailbox, streamer->stream, &err));
		assert_cuda(MemcpyDtoHAsync, step->outputs + i * step->bytes, y, step->bytes, streamer->stream);
	}
	step->graph = end_capture(streamer);
}

struct step_spec {
	unsigned layers, rows, replays;
	enum moe_buffer_kind kind;
	struct moe_model *model; /* The peer's own by default. */
};

#define new_step(streamer, ...) step_create(streamer, (struct step_spec){ __VA_ARGS__ })

static struct step *step_create(struct streamer *streamer, struct step_spec spec)
{
	struct moe_model *model = spec.model ?: streamer->peer->model;
	const size_t bytes = sizeof(float) * spec.rows * moe_model_layer(model, 0)->hidden;
	struct step *step = scratch(sizeof *step);
	struct moe_call *call = &step->call;

	*step = (struct step){ streamer, .layers = spec.layers, .replays = spec.replays, .bytes = bytes };
	*call = (struct moe_call){ sizeof *call, MOE_OP_LAYER, model, .rows = spec.rows, .x.dtype = MOE_F32 };
	record_outputs(step);

	assert_ok(moe_buffer_create(streamer->peer->client, spec.kind, 2 * bytes, &call->x.buffer, &err));
	call->y = call->x;
	call->y.offset = bytes;
	step->inputs = pinned_memory(spec.layers * bytes);
	step->outputs = pinned_memory(spec.layers * bytes);
	step->has_posted = pinned_memory(sizeof *step->has_posted);
	capture_step(step);
	return step;
}

static void launch(struct step *step, unsigned replay)
{
	for (unsigned i = 0; i < step->layers; i++)
		memcpy(step->inputs + i * step->bytes, part_of(step, step->all_inputs, i, replay), step->bytes);
	assert_cuda(GraphLaunch, step->graph, step->streamer->stream);
}

static void check(struct step *step, unsigned replay)
{
	assert_ok(finish_step(step->streamer));
	for (unsigned i = 0; i < step->layers; i++)
		if (memcmp(step->outputs + i * step->bytes, part_of(step, step->wanted, i, replay), step->bytes) != 0)
			ck_abort_msg("layer %u has the wrong bits in replay %u", i, replay);
}

static void replay_all(struct step *step)
{
	for (unsigned i = 0; i < step->replays; i++) {
		moe_mailbox_wake(step->streamer->mailbox);
		launch(step, i);
		check(step, i);
	}
}

/* The second time the calls are direct, and the daemon is stopped throughout. */
START_TEST(a_graph_of_48_layers_gives_the_bits_of_the_socket)
{
	const bool is_direct = _i;
	char folder[PATH_MAX];
	struct moe_model *deep;

	serve("--threads", "1", "--direct", is_direct ? "all" : "none");
	snprintf(folder, sizeof folder, "%s/deep", model_folder);
	assert_ok(test_synth((const char *[]){ "--shape", "qwen3_moe:32,16,4,2", "--layers", "48", folder, NULL },
			     (struct error *)&err));
	struct peer *peer = new_operator();
	assert_ok(moe_load(peer->client, SOURCE("deep", NULL, folder), NULL, &err));
	assert_ok(moe_model_open(peer->client, "deep", &deep, &err));
	ck_assert_uint_eq(moe_model_describe(deep)->n_layers, DEEP_LAYERS);

	use_gpu(0);
	struct step *step = new_step(new_streamer(peer), DEEP_LAYERS, 1, n_replays, buffer_kind(2), deep);
	ck_assert_double_eq(statistic("requests_completed"), DEEP_LAYERS); /* The capture has run nothing. */
	if (is_direct)
		pause_daemon();
	replay_all(step);
	resume_daemon();
	if (is_direct) /* The log has room for only so many records. */
		ck_assert_double_ge(statistic("requests_direct"), DEEP_LAYERS * MIN(n_replays, 10.0));
	else
		ck_assert_double_eq(statistic("requests_completed"), DEEP_LAYERS * (1.0 + n_replays));
}
END_TEST

/* The largest needs two batches. */
START_TEST(graphs_of_several_sizes_replay_in_any_order)
{
	static const unsigned sizes[] = { 1, 2, 5 }, order[] = { 2, 0, 0, 1, 2, 1, 0, 2, 1 };
	struct step *steps[ARRAY_SIZE(sizes)];
	unsigned done[ARRAY_SIZE(sizes)] = { 0 };

	serve("--max-batch-tokens", "4");
	use_gpu(0);
	struct streamer *streamer = new_streamer(new_peer());

	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++)
		steps[i] = new_step(streamer, 2, sizes[i], 3, buffer_kind((int)i));
	for (size_t i = 0; i < ARRAY_SIZE(order); i++) {
		launch(steps[order[i]], done[order[i]]);
		check(steps[order[i]], done[order[i]]++);
	}
}
END_TEST

static unsigned long count_daemon_switches(void)
{
	unsigned long sum = 0;
	char text[256];
	glob_t found;

	snprintf(text, sizeof text, "/proc/%d/task/*/status", (int)daemon_under_test.pid);
	ck_assert_int_eq(glob(text, 0, NULL, &found), 0);
	for (size_t i = 0; i < found.gl_pathc; i++) {
		FILE *status = fopen(found.gl_pathv[i], "re");

		ck_assert_ptr_nonnull(status);
		while (fgets(text, sizeof text, status))
			if (strstr(text, "ctxt_switches:"))
				sum += strtoul(strchr(text, ':') + 1, NULL, 10);
			else if (strncmp(text, "State:\tR", 8) == 0)
				sum += (unsigned long)lrand48(); /* A thread that spins never switches. */
		fclose(status);
	}
	globfree(&found);
	return sum;
}

/* Returns once no thread of the daemon has run for 50 ticks of the client's watch. */
static void await_sleeping_daemon(void)
{
	for (unsigned long before = 0, now; (now = count_daemon_switches()) != before; before = now)
		usleep(50000); /* bounded by the test's timeout */
}

/* The daemon is paused in its sleep, so it finds their first calls at once, and a request from a socket beside them. */
START_TEST(eight_replaying_clients_merge)
{
	struct step *steps[8];

	serve();
	use_gpu(0);
	for (size_t i = 0; i < ARRAY_SIZE(steps); i++)
		steps[i] = new_step(new_streamer(new_peer()), 2, 1, 1, buffer_kind((int)i));
	struct problem *by_socket = new_problem(new_peer(), .rows = 1);

	await_sleeping_daemon();
	pause_daemon();
	for (size_t i = 0; i < ARRAY_SIZE(steps); i++) {
		moe_mailbox_wake(steps[i]->streamer->mailbox);
		launch(steps[i], 0);
		await_flag(steps[i]->has_posted);
	}
	problem_submit(by_socket);
	resume_daemon();
	for (size_t i = 0; i < ARRAY_SIZE(steps); i++)
		check(steps[i], 0);
	problem_check(by_socket);
	ck_assert_uint_eq(moe_request_result(by_socket->request)->batch_clients, ARRAY_SIZE(steps) + 1);
}
END_TEST

START_TEST(a_replay_needs_no_hint_and_the_daemon_sleeps_again)
{
	serve();
	use_gpu(0);
	struct step *step = new_step(new_streamer(new_peer()), 2, 1, 2, buffer_kind(2));

	for (unsigned i = 0; i < step->replays; i++) {
		usleep(i * 1000000);
		launch(step, i);
		check(step, i);
		await_sleeping_daemon();
	}
}
END_TEST

/* With each setting only one of the two ways can work. The last leaves only the memory operations. */
static const struct {
	const char *name, *value;
} flaws[] = {
	{ "GPUSIM_FAIL", "cuStreamBatchMemOp:1:801" }, { "GPUSIM_FAIL", "cuStreamWaitValue64:1:900" },
	{ "GPUSIM_BREAK", "cuStreamBatchMemOp:idle" }, { "GPUSIM_BREAK", "cuStreamWaitValue64:idle" },
	{ "GPUSIM_FAIL", "cuLaunchHostFunc:1:801" },
};

START_TEST(the_probe_finds_the_way_that_works)
{
	serve();
	setenv(flaws[_i].name, flaws[_i].value, 1);
	use_gpu(0);
	replay_all(new_step(new_streamer(new_peer()), 2, 1, 2, buffer_kind(_i)));
}
END_TEST

void add_replay_tests(Suite *suite)
{
	TCase *deep = add_tests(suite, "deep"), *tests = add_tests(suite, "replay");

	tcase_set_timeout(deep, LONG_TEST_TIMEOUT_S);
	tcase_add_loop_test(deep, a_graph_of_48_layers_gives_the_bits_of_the_socket, 0,
			    strcmp(device, "cpu") == 0 ? 1 : 2);
	tcase_add_test(tests, graphs_of_several_sizes_replay_in_any_order);
	tcase_add_test(tests, eight_replaying_clients_merge);
	tcase_add_test(tests, a_replay_needs_no_hint_and_the_daemon_sleeps_again);
	tcase_add_loop_test(tests, the_probe_finds_the_way_that_works, 0, ARRAY_SIZE(flaws));
}
