/* Loads and unloads under clients that are at work. */
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

#include "tests/e2e/problem.h"
#include "tests/e2e/wire.h"

#define ROW_BYTES (HIDDEN * sizeof(uint16_t))
#define NAME basename(model_folder)

static const char *synthesize_beside(const char *name, const char *shape, const char *flag, const char *value)
{
	char *folder = scratch(PATH_MAX);

	snprintf(folder, PATH_MAX, "%s/%s", model_folder, name);
	synthesize(folder, shape, flag, value, "99");
	return folder;
}

static void fill_row(void *row)
{
	for (int i = 0; i < HIDDEN; i++)
		((uint16_t *)row)[i] = (uint16_t)(0x3e80 + 5 * i);
}

/* What a call like the endless one makes of that row. */
static const void *output_of(struct peer *peer, struct moe_call call)
{
	assert_ok(moe_buffer_create(peer->client, MOE_BUFFER_HOST, ROW_BYTES, &call.x.buffer, &err));
	call.y = call.x;
	call.rows = 1;
	fill_row(moe_buffer_data(call.x.buffer));
	assert_ok(moe_run(peer->client, &call, &err));
	return moe_buffer_data(call.x.buffer);
}

/* Gives that input to ever later rows of the endless request, until one had yet to start. Returns its output. */
static const void *later_output(const struct moe_call *call, struct moe_request *request)
{
	uint16_t input[HIDDEN], zeros[HIDDEN] = { 0 };

	fill_row(input);
	for (uint32_t lead = 4;; lead *= 2) {
		uint32_t row = moe_request_rows_done(request) + lead;
		char *data = (char *)moe_buffer_data(call->x.buffer) + row * ROW_BYTES;

		pause_daemon();
		fill_row(data);
		resume_daemon();
		assert_ok(moe_wait_rows(request, row + 1, MOE_FOREVER, &err));
		if (memcmp(data, input, ROW_BYTES) != 0 && memcmp(data, zeros, ROW_BYTES) != 0)
			return data;
	}
}

/* First the model, and then only its adapter. */
START_TEST(a_request_in_flight_finishes_on_the_weights_that_are_replaced)
{
	serve_with(SHAPE_OF_MOST, "bf16", 1, (const char *[]){ "--max-batch-tokens", "2", NULL });
	struct peer *peer = new_operator();
	struct moe_call call = endless_call(peer, 0), fresh;
	const char *kind = _i ? "adapters" : "weights";
	const uint64_t bytes = memory_for(peer, kind);
	struct moe_request *request;

	assert_ok(moe_adapter_open(peer->model, "0", &call.adapter, &err));
	const void *before = output_of(peer, call);
	assert_ok(moe_request_create(peer->client, &call, &request, &err));
	assert_ok(moe_submit(request, &err));
	assert_ok(moe_load(peer->client,
			   _i ? SOURCE(NULL, "0", synthesize_beside("new", SHAPE_OF_MOST, "--lora", "16"))
			      : SOURCE(NAME, NULL, synthesize_beside("new", SHAPE_OF_MOST, "--format", "bf16")),
			   NULL, &err));
	ck_assert_mem_eq(later_output(&call, request), before, ROW_BYTES);
	ck_assert_uint_eq(memory_for(peer, kind), 2 * bytes);
	assert_fails(moe_run(peer->client, &call, &err), -ESTALE,
		     _i ? "open the adapter again" : "open the model again");

	fresh = call;
	assert_ok(moe_model_open(peer->client, NAME, &fresh.model, &err));
	assert_fails(moe_run(peer->client, &fresh, &err), -ESTALE, "open the adapter again");
	assert_ok(moe_adapter_open(fresh.model, "0", &fresh.adapter, &err));
	ck_assert_mem_ne(output_of(peer, fresh), before, ROW_BYTES);

	assert_ok(moe_cancel(request, &err));
	assert_fails(moe_wait(request, MOE_FOREVER, &err), -ECANCELED, "cancelled");
	while (memory_for(peer, kind) != bytes) /* bounded by the test's timeout */
		continue;
}
END_TEST

START_TEST(handles_outlive_a_load_of_the_same_weights)
{
	serve_with(SHAPE_OF_MOST, "bf16", 1, (const char *[]){ NULL });
	struct peer *peer = new_operator();
	struct moe_call call = endless_call(peer, 0);
	const char *adapter = synthesize_beside("adapter", SHAPE_OF_MOST, "--lora", "16");

	assert_ok(moe_load(peer->client, SOURCE(NULL, "a", adapter), NULL, &err));
	assert_ok(moe_adapter_open(peer->model, "a", &call.adapter, &err));
	const void *before = output_of(peer, call);
	assert_ok(moe_load(peer->client, SOURCE(NAME, NULL, model_folder), NULL, &err));
	ck_assert_mem_eq(output_of(peer, call), before, ROW_BYTES);
	assert_ok(moe_load(peer->client, SOURCE(NULL, "a", adapter), NULL, &err));
	ck_assert_mem_eq(output_of(peer, call), before, ROW_BYTES);

	assert_ok(moe_unload(peer->client, SOURCE(NULL, "a"), NULL, &err));
	assert_fails(moe_run(peer->client, &call, &err), -ESTALE, "open the adapter again");
	ck_assert_int_eq(moe_error_reason(&err), MOE_REASON_STALE_ADAPTER);
	assert_ok(moe_unload(peer->client, SOURCE(NAME), NULL, &err));
	assert_ok(moe_load(peer->client, SOURCE(NAME, NULL, model_folder), NULL, &err));
	assert_fails(moe_run(peer->client, &call, &err), -ESTALE, "open the model again");
	ck_assert_int_eq(moe_error_reason(&err), MOE_REASON_STALE_MODEL);
}
END_TEST

START_TEST(an_unload_is_answered_once_the_memory_is_free)
{
	Moe__Source source = MOE__SOURCE__INIT;
	struct moe_model *model;

	serve("--max-batch-tokens", "2");
	struct peer *peer = new_peer();
	struct moe_request *endless = start_endless_request(peer, 0);

	wire_open_at(daemon_under_test.admin_socket);
	source.model = NAME;
	uint64_t unload = wire_send(COMMAND(UNLOAD, unload, &source));
	while (moe_model_open(peer->client, NAME, &model, &err) == 0)
		moe_model_close(model);
	ck_assert_ptr_nonnull(strstr(err.message, "the daemon serves no model"));
	assert_ok(moe_wait_rows(endless, moe_request_rows_done(endless) + 8, MOE_FOREVER, &err));
	ck_assert_uint_gt(memory_for(peer, "weights"), 0);
	assert_fails(wire_call(COMMAND(UNLOAD, unload, &source)), -ENOENT, "no model"); /* its answer comes first */

	assert_ok(moe_cancel(endless, &err));
	ck_assert_uint_eq(wire_reply()->id, unload);
	ck_assert_uint_eq(memory_for(peer, "weights"), 0);
}
END_TEST

static atomic_bool loading;

static void *load_wider_models(void *folders)
{
	const struct moe_connect_options options = { sizeof options, MOE_FOREVER };
	struct moe_client *client = NULL;

	int r = moe_connect(daemon_under_test.admin_socket, &options, &client, NULL);
	for (const char **folder = folders; r == 0 && *folder; folder++)
		r = moe_load(client, SOURCE("wide", NULL, *folder), NULL, NULL);
	if (r == 0)
		r = moe_unload(client, SOURCE("wide"), NULL, NULL);
	moe_disconnect(client);
	loading = false;
	return (void *)(intptr_t)r;
}

START_TEST(loads_that_grow_the_scratch_memory_change_no_result)
{
	serve();
	const char *folders[] = { synthesize_beside("a", "qwen3_moe:128,64,16,4", "--format", "bf16"),
				  synthesize_beside("b", "qwen3_moe:256,64,16,8", "--format", "fp8"),
				  synthesize_beside("c", "qwen3_moe:512,64,16,8", "--format", "bf16"), NULL };
	struct problem *problem = new_problem(new_peer(), .rows = 3, .flags = MOE_CALL_REPORT);
	const uint64_t scratch_before = memory_for(problem->peer, "scratch");
	pthread_t thread;
	void *result;

	problem_solve(problem);
	const uint8_t *expected = problem_snapshot(problem);
	loading = true;
	ck_assert_int_eq(pthread_create(&thread, NULL, load_wider_models, folders), 0);
	do {
		memset((char *)moe_buffer_data(problem->buffer) + problem->call.y.offset, 0, HIDDEN * sizeof(float));
		assert_ok(moe_run(problem->peer->client, &problem->call, &err));
		ck_assert_mem_eq(moe_buffer_data(problem->buffer), expected, problem->size);
	} while (loading);
	pthread_join(thread, &result);
	ck_assert_ptr_null(result);
	ck_assert_uint_gt(memory_for(problem->peer, "scratch"), 2 * scratch_before);
	problem_solve(problem);
}
END_TEST

START_TEST(only_the_admin_socket_changes_what_is_served)
{
	serve();
	struct moe_client *client = new_peer()->client;

	assert_fails(moe_load(client, SOURCE("other", NULL, model_folder), NULL, &err), -EPERM,
		     "only the admin socket");
	assert_fails(moe_unload(client, SOURCE(NAME), NULL, &err), -EPERM, "only the admin socket");
	assert_fails(moe_reload(client, NULL, &err), -EPERM, "only the admin socket");
	assert_daemon_works();
}
END_TEST

START_TEST(a_bad_order_is_refused_by_name)
{
	char *long_name = memset(scratch(200), 'x', 200);

	serve();
	struct moe_client *client = new_operator()->client;

	assert_fails(moe_load(client, SOURCE("m"), NULL, &err), -EINVAL, "the folder is missing");
	assert_fails(moe_load(client, SOURCE(long_name, NULL, "/"), NULL, &err), -EINVAL, "1 to 127 bytes");
	assert_fails(moe_load(client, SOURCE(NULL, long_name, "/"), NULL, &err), -EINVAL, "1 to 127 bytes");
	assert_fails(moe_load(client, SOURCE("m", "a", "/"), NULL, &err), -ENOENT, "there is no model 'm'");
	assert_fails(moe_unload(client, SOURCE(NULL), NULL, &err), -EINVAL, "name the model");
	assert_fails(moe_unload(client, SOURCE(NAME, ""), NULL, &err), -EINVAL, "the adapter's name is empty");
	assert_fails(moe_unload(client, SOURCE(NAME, NULL, "/"), NULL, &err), -EINVAL, "no folder");
	assert_fails(moe_unload(client, SOURCE(NULL, "a"), NULL, &err), -ENOENT, "has no adapter 'a'");
	assert_fails(moe_unload(client, &(struct moe_source){ sizeof(struct moe_source), 4, NAME }, NULL, &err),
		     -ENOTSUP, "flags 0x4");
	assert_daemon_works();
}
END_TEST

START_TEST(a_cancelled_load_changes_nothing)
{
	Moe__Source source = MOE__SOURCE__INIT;
	Moe__Cancel cancel = MOE__CANCEL__INIT;
	struct moe_model *model;

	serve();
	wire_open_at(daemon_under_test.admin_socket);
	source.model = "other";
	source.folder = model_folder;
	pause_daemon();
	cancel.command = wire_send(COMMAND(LOAD, load, &source));
	wire_send(COMMAND(CANCEL, cancel, &cancel));
	resume_daemon();
	assert_fails(wire_result(), -ECANCELED, "cancelled by the client");
	assert_ok(wire_result());
	assert_fails(moe_model_open(new_peer()->client, "other", &model, &err), -ENOENT, "there is no model");
}
END_TEST

void add_change_tests(Suite *suite)
{
	TCase *tests = add_tests(suite, "changes");

	tcase_add_loop_test(tests, a_request_in_flight_finishes_on_the_weights_that_are_replaced, 0, 2);
	tcase_add_test(tests, handles_outlive_a_load_of_the_same_weights);
	tcase_add_test(tests, an_unload_is_answered_once_the_memory_is_free);
	tcase_add_test(tests, loads_that_grow_the_scratch_memory_change_no_result);
	if (strcmp(device, "cpu") != 0)
		return; /* the rest never reach a device */
	tcase_add_test(tests, only_the_admin_socket_changes_what_is_served);
	tcase_add_test(tests, a_bad_order_is_refused_by_name);
	tcase_add_test(tests, a_cancelled_load_changes_nothing);
}
