/* Clients that break the protocol, or know a newer one. */
#include "daemon/net/limits.h"
#include "tests/e2e/problem.h"
#include "tests/e2e/wire.h"

static const struct {
	uint8_t bytes[16];
	size_t size, n_fds;
	int code;
	const char *text;
} bad_frames[] = {
	{ "GET / HTTP/1.1", 14, 0, -EMSGSIZE, "over the limit of 65536" },
	{ { 1, 0, 1, 0 }, 8, 0, -EMSGSIZE, "65537 bytes" },
	{ { 3, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 0xff }, 11, 0, -EBADMSG, "not a valid command" },
	{ { 0 }, 8, 0, -EBADMSG, "no id" },
	{ { 2, 0, 0, 0, 1, 0, 0, 0, 8, 1 }, 10, 0, -EPROTO, "descriptor that was not sent" },
	{ { 2, 0, 0, 0, 2, 0, 0, 0, 8, 1 }, 10, 2, -EPROTO, "announces 2 descriptors" },
	{ { 2, 0, 0, 0, 0, 0, 0, 0, 8, 1 }, 10, 1, -EPROTO, "no frame announced" },
	{ { 2, 0, 0, 0, 1, 0, 0, 0, 8, 1 }, 10, 100, -EPROTO, "too many were sent" },
};

static void assert_dropped(int code, const char *text)
{
	const Moe__Reply *reply;

	while ((reply = wire_reply()) && reply->id != 0)
		continue;
	ck_assert(reply && reply->body_case == MOE__REPLY__BODY_ERROR);
	ck_assert_msg((int)reply->error->code == -code && strstr(reply->error->message, text), "%s",
		      reply->error->message);
	ck_assert_ptr_null(wire_reply());
}

START_TEST(a_bad_frame_drops_only_its_sender)
{
	serve();
	struct problem *bystander = new_problem(new_peer(), .rows = 2);

	for (size_t i = 0; i < ARRAY_SIZE(bad_frames); i++) {
		wire_open();
		wire_send_bytes(bad_frames[i].bytes, bad_frames[i].size, bad_frames[i].n_fds);
		assert_dropped(bad_frames[i].code, bad_frames[i].text);
		problem_solve(bystander);
	}
}
END_TEST

START_TEST(a_frame_that_unpacks_to_megabytes_is_refused)
{
	uint8_t *bytes = scratch(FRAME_HEADER_SIZE + COMMAND_MAX_SIZE);

	serve();
	wire_open();
	bytes[2] = COMMAND_MAX_SIZE >> 16;
	for (size_t i = 0; i < COMMAND_MAX_SIZE; i += 2)
		bytes[FRAME_HEADER_SIZE + i] = 7 << 3 | 2; /* an empty Submit */
	wire_send_bytes(bytes, FRAME_HEADER_SIZE + COMMAND_MAX_SIZE, 0);
	assert_dropped(-EBADMSG, "not a valid command");
	assert_daemon_works();
}
END_TEST

START_TEST(half_a_frame_holds_up_nobody)
{
	serve();
	wire_open();
	wire_send_bytes((uint8_t[]){ 100, 0, 0, 0, 0, 0, 0, 0, 8 }, 9, 0);
	assert_daemon_works();
}
END_TEST

START_TEST(the_hello_comes_first_and_agrees_on_a_version)
{
	Moe__Query query = MOE__QUERY__INIT;
	Moe__Hello hello = MOE__HELLO__INIT;

	serve();
	wire_connect();
	wire_send(COMMAND(QUERY, query, &query));
	assert_dropped(-EPROTO, "must be a hello");

	wire_connect();
	hello.min_version = 7;
	hello.max_version = 9;
	assert_fails(wire_call(COMMAND(HELLO, hello, &hello)), -EPROTO, "versions 7 to 9");

	const Moe__Welcome *welcome = wire_open();
	ck_assert(welcome->version == PROTOCOL_VERSION &&
		  welcome->features == (MOE_FEATURE_REASONS | MOE_FEATURE_IDENTITY | MOE_FEATURE_EXPERTS_INFO |
					MOE_FEATURE_MAILBOX | MOE_FEATURE_UPLOADS | MOE_FEATURE_EXPERT_COUNTS));
	assert_fails(wire_call(COMMAND(HELLO, hello, &hello)), -EALREADY, "only one hello");
}
END_TEST

START_TEST(an_option_from_a_newer_client_is_refused_by_number)
{
	ProtobufCMessageUnknownField option = { 99, PROTOBUF_C_WIRE_TYPE_VARINT, 1, (uint8_t[]){ 1 } };

	serve();
	wire_open();
	Moe__Command *command = COMMAND(SUBMIT, submit, wire_submission(1));
	ProtobufCMessage *levels[] = { &command->base, &command->submit->base, &command->submit->x->base };
	const char *texts[] = { "field 99 of Command", "field 99 of Submit", "field 99 of Tensor" };

	for (size_t i = 0; i < ARRAY_SIZE(levels); i++) {
		levels[i]->unknown_fields = &option;
		levels[i]->n_unknown_fields = 1;
		assert_fails(wire_call(command), -ENOTSUP, texts[i]);
		levels[i]->n_unknown_fields = 0;
	}
	assert_ok(wire_call(command));
}
END_TEST

START_TEST(names_that_mean_nothing_are_refused)
{
	Moe__ClientMemfd memfd = MOE__CLIENT_MEMFD__INIT;
	Moe__AddEvent event = MOE__ADD_EVENT__INIT;
	Moe__Release release = MOE__RELEASE__INIT;
	Moe__Query query = MOE__QUERY__INIT;

	serve();
	wire_open();
	Moe__Submit *good = wire_submission(1), bad = *good;
	Moe__Command *command = COMMAND(SUBMIT, submit, &bad);

	bad.model = 77;
	assert_fails(wire_call(command), -ESTALE, "handle 77");
	bad = *good, bad.layer = UINT64_C(1) << 32;
	assert_fails(wire_call(command), -ENOENT, "layer 4294967296");
	bad = *good, bad.rows = (UINT64_C(1) << 32) + 1;
	assert_fails(wire_call(command), -EINVAL, "4294967297 rows");
	bad = *good, bad.op = (Moe__Op)-1;
	assert_fails(wire_call(command), -ENOTSUP, "operation -1");
	bad = *good, bad.ready_event = good->x->buffer;
	assert_fails(wire_call(command), -ENOENT, "no event");
	release.resource = 77;
	assert_fails(wire_call(COMMAND(RELEASE, release, &release)), -ENOENT, "no buffer or event 77");
	assert_fails(wire_call(COMMAND(QUERY, query, &query)), -ENOTSUP, "topic 0");
	assert_fails(wire_call(ADD_BUFFER(CLIENT_MEMFD, client_memfd, &memfd)), -EBADF, "no descriptor");
	assert_fails(wire_call(COMMAND(ADD_EVENT, add_event, &event)), -ENOTSUP, "CUDA IPC was not agreed");
	assert_fails(wire_call(&(Moe__Command)MOE__COMMAND__INIT), -EINVAL, "empty");
	assert_ok(wire_call(COMMAND(SUBMIT, submit, good)));
}
END_TEST

START_TEST(a_buffer_belongs_to_one_connection)
{
	serve();
	wire_open();
	Moe__Submit *submit = wire_submission(1);
	struct channel owner = wire;

	channel_init(&wire, -1, 0);
	wire_open();
	assert_fails(wire_call(COMMAND(SUBMIT, submit, submit)), -ENOENT, "x: this connection has no buffer");
	ck_assert_int_eq(moe_error_reason(&err), MOE_REASON_NO_RESOURCE);
	channel_close(&owner);
}
END_TEST

START_TEST(a_connection_has_a_limited_number_of_buffers)
{
	Moe__NewMemfd memfd = MOE__NEW_MEMFD__INIT;

	serve();
	wire_open();
	memfd.size = 1;
	for (int i = 0; i < MAX_RESOURCES; i++)
		assert_ok(wire_call(ADD_BUFFER(NEW_MEMFD, new_memfd, &memfd)));
	assert_fails(wire_call(ADD_BUFFER(NEW_MEMFD, new_memfd, &memfd)), -ENOSPC, "1024 buffers");
	assert_daemon_works();
}
END_TEST

START_TEST(a_connection_has_a_limited_number_of_requests)
{
	const Moe__Reply *reply;

	serve("--max-batch-tokens", "1");
	wire_open();
	Moe__Submit *submit = wire_submission(100000);
	uint64_t last = 0;

	for (int i = 0; i <= MAX_REQUESTS; i++)
		last = wire_send(COMMAND(SUBMIT, submit, submit));
	while ((reply = wire_reply())->body_case == MOE__REPLY__BODY_PROGRESS)
		continue;
	ck_assert(reply->id == last && reply->body_case == MOE__REPLY__BODY_ERROR && reply->error->code == EAGAIN);
	assert_daemon_works();
}
END_TEST

/* The replies would come to about 40 times MAX_UNSENT_BYTES. */
START_TEST(a_client_that_does_not_read_is_not_read_and_loses_nothing)
{
	enum {
		N = 60000
	};
	Moe__Query query = MOE__QUERY__INIT;
	uint64_t last = 0;

	serve();
	wire_open();
	query.topic = MOE__TOPIC__TOPIC_STATS;
	for (int i = 0; i < N; i++)
		last = wire_send(COMMAND(QUERY, query, &query));
	assert_daemon_works();
	assert_ok(channel_flush(&wire, (struct error *)&err));
	ck_assert_uint_gt(wire.unsent, 0);

	for (uint64_t id = last - N + 1; id <= last - N + 5000; id++)
		if (wire_reply()->id != id)
			ck_abort_msg("reply %lu is missing", id);
}
END_TEST

void add_protocol_tests(Suite *suite)
{
	TCase *tests = add_tests(suite, "protocol");

	tcase_add_test(tests, a_bad_frame_drops_only_its_sender);
	tcase_add_test(tests, a_frame_that_unpacks_to_megabytes_is_refused);
	tcase_add_test(tests, half_a_frame_holds_up_nobody);
	tcase_add_test(tests, the_hello_comes_first_and_agrees_on_a_version);
	tcase_add_test(tests, an_option_from_a_newer_client_is_refused_by_number);
	tcase_add_test(tests, names_that_mean_nothing_are_refused);
	tcase_add_test(tests, a_buffer_belongs_to_one_connection);
	tcase_add_test(tests, a_connection_has_a_limited_number_of_buffers);
	tcase_add_test(tests, a_connection_has_a_limited_number_of_requests);
	tcase_add_test(tests, a_client_that_does_not_read_is_not_read_and_loses_nothing);
}
