/* Adapters that clients upload. The daemon holds the same ones as "0" and "1", and must give the same bits for them. */
#include <fcntl.h>
#include <json-c/json.h>
#include <sys/mman.h>
#include <unistd.h>

#include "proto/build_id.h"
#include "tests/e2e/problem.h"
#include "tests/e2e/wire_mailbox.h"

#define serve_adapters(...) serve_with(SHAPE_OF_MOST, "bf16", 2, (const char *[]){ __VA_ARGS__ __VA_OPT__(, ) NULL })

static struct moe_adapter *upload(struct peer *peer, int number)
{
	struct moe_adapter *adapter;

	assert_ok(moe_adapter_upload(peer->model, "mine", files_of_adapter(number), &adapter, &err));
	return adapter;
}

static const uint8_t *bits_with(struct problem *problem, struct moe_adapter *adapter)
{
	problem->call.adapter = adapter;
	problem_upload(problem);
	assert_ok(moe_run(problem->peer->client, &problem->call, &err));
	return problem_snapshot(problem);
}

static void await_adapter_bytes(struct peer *peer, uint64_t bytes)
{
	while (memory_for(peer, "adapters") != bytes) /* bounded by the test's timeout */
		continue;
}

START_TEST(an_upload_gives_the_bits_of_the_operators_copy)
{
	serve_adapters();
	struct peer *peer = new_peer();
	struct problem *problem = new_problem(peer, .kind = buffer_kind(1), .layer = 1, .rows = 3);
	const uint64_t bytes = memory_for(peer, "adapters");
	struct moe_adapter *own = upload(peer, 0), *held;

	for (int i = 0; i < 2; i++) {
		assert_ok(moe_adapter_open(peer->model, i ? "1" : "0", &held, &err));
		if (i) {
			ck_assert_mem_ne(bits_with(problem, own), bits_with(problem, held), problem->size);
			assert_ok(moe_adapter_replace(own, files_of_adapter(i), &err));
		}
		ck_assert_mem_eq(bits_with(problem, own), bits_with(problem, held), problem->size);
		ck_assert_uint_eq(moe_adapter_identity(own), moe_adapter_identity(held));
		ck_assert_uint_eq(moe_adapter_describe(own)->weight_bytes, moe_adapter_describe(held)->weight_bytes);
	}
	ck_assert_str_eq(moe_adapter_describe(own)->name, "mine");
	assert_fails(moe_adapter_replace(held, files_of_adapter(0), &err), -EPERM, "only the admin socket");
	moe_adapter_close(own);
	await_adapter_bytes(peer, bytes);
}
END_TEST

START_TEST(a_request_keeps_its_weights_and_their_quota)
{
	serve_adapters("--max-batch-tokens", "2");
	struct peer *peer = new_peer();
	struct moe_call call = endless_call(peer, 0);
	const uint64_t bytes = memory_for(peer, "adapters");
	struct moe_request *request;

	call.adapter = upload(peer, 0);
	const uint64_t size = moe_adapter_describe(call.adapter)->weight_bytes;
	assert_ok(moe_request_create(peer->client, &call, &request, &err));
	assert_ok(moe_submit(request, &err));
	assert_ok(moe_adapter_replace(call.adapter, files_of_adapter(1), &err));
	assert_ok(moe_wait_rows(request, moe_request_rows_done(request) + 4, MOE_FOREVER, &err));
	ck_assert_uint_eq(memory_for(peer, "adapters"), bytes + 2 * size);

	json_object *clients = query(peer->client, MOE_TOPIC_CLIENTS), *held;
	ck_assert_int_eq(json_pointer_get(clients, "/clients/0/uploaded_bytes", &held), 0);
	ck_assert_uint_eq(json_object_get_uint64(held), 2 * size);
	json_object_put(clients);

	moe_disconnect(peer->client);
	peer->client = NULL;
	await_adapter_bytes(new_peer(), bytes);
}
END_TEST

START_TEST(a_load_of_the_model_ends_its_uploads)
{
	serve_adapters();
	struct peer *peer = new_operator();
	struct problem *problem = new_problem(peer, .rows = 1);
	struct moe_adapter *own = upload(peer, 0);
	const uint8_t *before = bits_with(problem, own);

	assert_ok(moe_load(peer->client, SOURCE(basename(model_folder), NULL, model_folder), NULL, &err));
	assert_fails(moe_run(peer->client, &problem->call, &err), -ESTALE, "upload it");
	assert_fails(moe_adapter_replace(own, files_of_adapter(0), &err), -ESTALE, "upload it");
	ck_assert_int_eq(moe_error_reason(&err), MOE_REASON_STALE_ADAPTER);
	ck_assert_mem_eq(bits_with(problem, upload(peer, 0)), before, problem->size);
}
END_TEST

/* ---- Without libmoe ---- */

/* Returns the command's id. */
static uint64_t send_upload(Moe__UploadAdapter command, int number, unsigned seals)
{
	const struct moe_adapter_files *files = files_of_adapter(number);
	const int fd = memfd_create("upload", MFD_ALLOW_SEALING);

	ck_assert_int_eq(write(fd, files->config, files->config_size), files->config_size);
	ck_assert_int_eq(write(fd, files->weights, files->weights_size), files->weights_size);
	ck_assert_int_eq(fcntl(fd, F_ADD_SEALS, seals), 0);
	command.config_size += files->config_size;

	const uint64_t id = wire_send_with_fd(COMMAND(UPLOAD_ADAPTER, upload_adapter, &command), fd);
	close(fd);
	return id;
}

static Moe__UploadAdapter upload_command(uint64_t model, uint64_t replaces)
{
	return (Moe__UploadAdapter){ PROTOBUF_C_MESSAGE_INIT(&moe__upload_adapter__descriptor), model, "raw",
				     .replaces = replaces };
}

/* Returns the adapter's handle. */
static uint64_t wire_upload(uint64_t model, uint64_t replaces, int number)
{
	send_upload(upload_command(model, replaces), number, F_SEAL_SHRINK);

	const Moe__Reply *reply = wire_reply();
	ck_assert_int_eq(reply->body_case, MOE__REPLY__BODY_ADAPTER);
	return reply->adapter->handle;
}

static void use_adapter(Moe__Submit *submit, uint64_t handle)
{
	Moe__AdapterRange *range = scratch(sizeof *range);

	moe__adapter_range__init(range);
	range->adapter = handle;
	range->rows = submit->rows;
	submit->adapters = scratch(sizeof(Moe__AdapterRange *));
	submit->adapters[0] = range;
	submit->n_adapters = 1;
}

START_TEST(no_other_client_can_name_it)
{
	Moe__OpenAdapter open = MOE__OPEN_ADAPTER__INIT;
	Moe__CloseAdapter close = MOE__CLOSE_ADAPTER__INIT;
	Moe__OpenLog log = MOE__OPEN_LOG__INIT;
	Moe__Borrow borrow = MOE__BORROW__INIT;
	struct wire_mailbox mailbox;
	uint32_t id;

	serve_adapters("--direct", "cpu");
	struct problem *problem = new_problem(new_peer(), .rows = 2);
	const uint8_t *before = bits_with(problem, upload(problem->peer, 0));

	wire_open_at(_i ? daemon_under_test.admin_socket : daemon_under_test.socket);
	Moe__Submit *submit = wire_layer_call(1, 0).submit;
	const uint64_t model = open.model = close.model = borrow.model = submit->model;
	const uint64_t own = wire_upload(model, 0, 1), theirs = own - 1; /* Handles are consecutive. */

	open.name = "mine";
	assert_fails(wire_call(COMMAND(OPEN_ADAPTER, open_adapter, &open)), -ENOENT, "it has 0, 1");
	use_adapter(submit, theirs);
	assert_fails(wire_call(COMMAND(SUBMIT, submit, submit)), -ESTALE, "stale");
	assert_ok(wire_mailbox_open(&mailbox));
	assert_fails(wire_prepare(&mailbox, submit, &id), -ESTALE, "stale");
	send_upload(upload_command(model, theirs), 1, F_SEAL_SHRINK);
	assert_fails(wire_result(), -ESTALE, "stale");
	close.adapter = borrow.adapter = theirs;
	assert_ok(wire_call(COMMAND(CLOSE_ADAPTER, close_adapter, &close)));

	log.build = MOED_BUILD_ID;
	assert_ok(wire_call(COMMAND(OPEN_LOG, open_log, &log)));
	assert_fails(wire_call(COMMAND(BORROW, borrow, &borrow)), -ESTALE, "stale");
	ck_assert_int_lt(wire_fd, 0);
	borrow.adapter = own;
	assert_ok(wire_call(COMMAND(BORROW, borrow, &borrow)));
	ck_assert_int_ge(wire_fd, 0);

	close.adapter = theirs - 1; /* This is the operator's. */
	assert_fails(wire_call(COMMAND(CLOSE_ADAPTER, close_adapter, &close)), -EPERM, "only the admin socket");
	ck_assert_mem_eq(bits_with(problem, problem->call.adapter), before, problem->size);
}
END_TEST

START_TEST(a_prepared_call_follows_a_replacement)
{
	struct wire_mailbox mailbox;
	uint32_t id;

	serve_adapters();
	wire_open();

	const struct wire_layer_call call = wire_layer_call(2, 0);
	const uint64_t model = call.submit->model, handle = wire_upload(model, 0, 0);
	void *expected = scratch(call.bytes);

	use_adapter(call.submit, wire_upload(model, 0, 1));
	assert_ok(wire_call(COMMAND(SUBMIT, submit, call.submit)));
	memcpy(expected, call.y, call.bytes);
	use_adapter(call.submit, handle);
	assert_ok(wire_mailbox_open(&mailbox));
	assert_ok(wire_prepare(&mailbox, call.submit, &id));
	for (int is_replaced = 0; is_replaced < 2; is_replaced++) {
		wire_post(&mailbox, id);
		assert_ok(wire_join(&mailbox, &err));
		ck_assert_int_eq(memcmp(call.y, expected, call.bytes) == 0, is_replaced);
		ck_assert_uint_eq(wire_upload(model, handle, 1), handle);
	}
}
END_TEST

START_TEST(bad_commands_are_refused)
{
	serve_adapters();
	wire_open();

	const Moe__UploadAdapter good = upload_command(wire_submission(1)->model, 0);
	Moe__UploadAdapter command = good;

	assert_fails(wire_call(COMMAND(UPLOAD_ADAPTER, upload_adapter, &command)), -EBADF, "no descriptor");
	send_upload(good, 0, 0);
	assert_fails(wire_result(), -EINVAL, "not sealed");
	command.config_size = 1 << 30;
	send_upload(command, 0, F_SEAL_SHRINK);
	assert_fails(wire_result(), -EINVAL, "leaves the memfd");
	command = good;
	command.name = "";
	send_upload(command, 0, F_SEAL_SHRINK);
	assert_fails(wire_result(), -EINVAL, "1 to 127 bytes");
	send_upload(upload_command(good.model + 100, 0), 0, F_SEAL_SHRINK);
	assert_fails(wire_result(), -ESTALE, "open the model again");
	assert_daemon_works();
}
END_TEST

/* Some are then running, and the rest waiting. */
START_TEST(a_client_may_leave_during_its_uploads)
{
	serve_adapters();
	struct peer *peer = new_peer();
	const uint64_t bytes = memory_for(peer, "adapters");

	for (int round = 0; round < 5; round++) {
		wire_open();

		const uint64_t model = wire_submission(1)->model;
		for (int i = 0; i < 6; i++)
			send_upload(upload_command(model, 0), i % 2, F_SEAL_SHRINK);
		for (int i = 0; i < round; i++)
			assert_ok(wire_result());
		channel_close(&wire);
	}
	upload(peer, 0); /* This runs after all of those. */
	await_adapter_bytes(peer, bytes + bytes / 2);
}
END_TEST

void add_upload_tests(Suite *suite)
{
	TCase *tests = add_tests(suite, "uploads");

	tcase_add_test(tests, an_upload_gives_the_bits_of_the_operators_copy);
	tcase_add_test(tests, a_request_keeps_its_weights_and_their_quota);
	if (strcmp(device, "cpu") != 0) /* The rest never reach a GPU. */
		return;
	tcase_add_test(tests, a_load_of_the_model_ends_its_uploads);
	tcase_add_loop_test(tests, no_other_client_can_name_it, 0, 2);
	tcase_add_test(tests, a_prepared_call_follows_a_replacement);
	tcase_add_test(tests, bad_commands_are_refused);
	tcase_add_test(tests, a_client_may_leave_during_its_uploads);
}
