/* Repeats each job of the daemon until every allocation or driver call on its way has failed once. The job must then
 * give the right result or an error, and in the end the daemon must have given everything back.
 *
 *   fault_tests cpu|cuda CASES, with $MOED a daemon that has inject.c */
#include <dirent.h>
#include <glob.h>
#include <json-c/json.h>
#include <limits.h>
#include <netinet/in.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/e2e/problem.h"
#include "tests/e2e/wire_mailbox.h"
#include "tests/faults/faults.h"

#define ROWS 2
#define BYTES (ROWS * HIDDEN * sizeof(float))

static const char *cases;
static uint32_t call_flags = MOE_CALL_REPORT;
static const struct moe_adapter_files *uploaded; /* If this is NULL, calls use the operator's adapter. */
static struct faults *faults;
static enum fault kind;

static void set_up(void)
{
	int fd = memfd_create("faults", 0);
	char path[64];

	ck_assert_int_eq(ftruncate(fd, sizeof *faults), 0);
	faults = mmap(NULL, sizeof *faults, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	ck_assert_ptr_ne(faults, MAP_FAILED);
	snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
	setenv("MOED_FAULTS", path, 1);
}

/* Returns at how many sites the job was made to fail. */
static unsigned exhaust(int (*job)(const void *argument), const void *argument)
{
	for (unsigned n = 0;; n++) {
		faults->armed = kind;

		int r = job(argument);
		if (atomic_exchange(&faults->armed, FAULT_NONE) == kind) {
			assert_ok(r);
			return n;
		}
		ck_assert_msg(r == 0 || strcasestr(err.message, "memory") || r == -ECONNRESET,
			      "the failure is not named: %s", err.message);
	}
}

static int count_descriptors(void)
{
	char path[64];
	int n = 0;

	snprintf(path, sizeof path, "/proc/%d/fd", (int)daemon_under_test.pid);
	DIR *folder = opendir(path);
	ck_assert_ptr_nonnull(folder);
	while (readdir(folder))
		n++;
	closedir(folder);
	return n;
}

static int baseline(void)
{
	await_statistic("clients", 1);
	return count_descriptors();
}

/* LeakSanitizer, where it is built in, adds the heap: a leak changes the exit status. */
static void assert_all_is_given_back(int descriptors)
{
	await_statistic("clients", 1);
	await_statistic("buffers", 0);
	while (count_descriptors() > descriptors) /* bounded by the test's timeout */
		usleep(1000);
	assert_daemon_works();
	ck_assert_int_eq(test_daemon_stop(&daemon_under_test), 0);
	daemon_under_test.pid = 0;
	ck_assert_int_eq(faults->mapped_bytes, 0);
	ck_assert_int_eq(faults->driver_objects, 0);
	ck_assert_uint_lt(faults->n_sites, MAX_SITES);
	printf("%s: %u sites\n", tcase_name(), faults->n_sites);
}

static int connect_to(const char *socket, struct moe_client **ret)
{
	return moe_connect(socket, &(struct moe_connect_options){ sizeof(struct moe_connect_options), MOE_FOREVER },
			   ret, &err);
}

/* ---- Loading ---- */

/* With no fault armed. */
static char *describe_models(void)
{
	enum fault armed = atomic_exchange(&faults->armed, FAULT_NONE);
	struct moe_client *client;
	char *json;

	assert_ok(connect_to(daemon_under_test.socket, &client));
	assert_ok(moe_query(client, MOE_TOPIC_MODELS, &json, &err));
	moe_disconnect(client);
	faults->armed = armed;
	return json;
}

static char *expected_models;

/* It replaces what is there by the same, so success and failure must leave the same. */
static int load_again(const void *source)
{
	struct moe_client *client = NULL;

	int r = connect_to(daemon_under_test.admin_socket, &client);
	if (r == 0)
		r = source ? moe_load(client, source, NULL, &err) : moe_reload(client, NULL, &err);
	moe_disconnect(client);

	char *models = describe_models();
	ck_assert_str_eq(models, expected_models);
	free(models);
	return r;
}

static int load(const void *source)
{
	struct moe_client *client = NULL;

	int r = connect_to(daemon_under_test.admin_socket, &client);
	if (r == 0)
		r = moe_load(client, source, NULL, &err);
	moe_disconnect(client);
	return r;
}

static int unload(const void *name)
{
	struct moe_client *client = NULL;

	int r = connect_to(daemon_under_test.admin_socket, &client);
	if (r == 0)
		r = moe_unload(client, SOURCE(name), NULL, &err);
	moe_disconnect(client);
	return r == -ENOENT ? 0 : r; /* it was the reply that failed the last time */
}

static void exhaust_again(const struct moe_source *source)
{
	expected_models = describe_models();
	exhaust(load_again, source);
	free(expected_models);
}

/* The first load on a GPU checks its kernels, and grows the scratch memory. */
static void exhaust_case(const char *folder)
{
	char model[PATH_MAX], adapter[PATH_MAX];

	snprintf(model, sizeof model, "%s/model", folder);
	snprintf(adapter, sizeof adapter, "%s/adapter", folder);
	if (strcmp(device, "cpu") == 0)
		assert_ok(load(SOURCE("case", NULL, model)));
	else
		exhaust(load, SOURCE("case", NULL, model));
	if (access(adapter, F_OK) == 0)
		assert_ok(load(SOURCE("case", "adapter", adapter)));
	exhaust_again(SOURCE("case", NULL, model));
	exhaust(unload, "case");
}

/* The folder holds one GGUF file, so that the search for it allocates too. */
static void exhaust_gguf(void)
{
	char folder[PATH_MAX], file[PATH_MAX];

	snprintf(folder, sizeof folder, "%s/gguf", model_folder);
	snprintf(file, sizeof file, "%s/gguf/model/m.gguf", model_folder);
	synthesize(file, "deepseek_v3:256,32,8,2", "--format", "Q4_K_M", "0");
	exhaust_case(folder);
}

START_TEST(loads)
{
	char pattern[PATH_MAX];
	glob_t found;

	kind = _i;
	serve();
	int descriptors = baseline();

	/* The back ends' paths differ by layout, and the loader's by family and format too. */
	snprintf(pattern, sizeof pattern, "%s/%s", cases,
		 strcmp(device, "cpu") == 0 ? "*" : "{lora_per_expert,gptq_int4_desc_act,nemotron_h_latent}");
	ck_assert_int_eq(glob(pattern, GLOB_BRACE, NULL, &found), 0);
	for (size_t i = 0; i < found.gl_pathc; i++)
		exhaust_case(found.gl_pathv[i]);
	globfree(&found);
	exhaust_gguf();
	exhaust_again(NULL);
	ck_assert_uint_gt(faults->n_sites, 50);
	assert_all_is_given_back(descriptors);
}
END_TEST

/* ---- Requests ---- */

static int run_request(struct moe_client *client, enum moe_buffer_kind buffers, float *values)
{
	struct moe_call call = { sizeof call, MOE_OP_LAYER, .rows = ROWS, .flags = call_flags, .x.dtype = MOE_F32 };

	for (size_t i = 0; i < BYTES / sizeof *values; i++)
		values[i] = (float)(i % 7) - 3;

	int r = moe_model_open(client, NULL, &call.model, &err);
	if (r == 0)
		r = uploaded ? moe_adapter_upload(call.model, NULL, uploaded, &call.adapter, &err)
			     : moe_adapter_open(call.model, "0", &call.adapter, &err);
	if (r == 0)
		r = moe_buffer_create(client, buffers, BYTES, &call.x.buffer, &err);
	if (r == 0)
		r = moe_buffer_write(call.x.buffer, 0, values, BYTES, &err);
	if (r == 0 && buffers == MOE_BUFFER_CUDA_IPC && (r = moe_event_create(client, &call.ready, &err)) == 0)
		r = moe_event_record(call.ready, NULL, &err);
	call.y = call.x;
	if (r == 0)
		r = moe_run(client, &call, &err);
	if (r == 0)
		r = moe_buffer_read(call.x.buffer, 0, values, BYTES, &err);
	return r < 0 ? r : moe_buffer_release(call.x.buffer, &err);
}

static float expected_values[ROWS * HIDDEN];

static int visit(const void *buffers)
{
	float values[ROWS * HIDDEN];
	struct moe_client *client = NULL;

	int r = connect_to(daemon_under_test.socket, &client);
	if (r == 0)
		r = run_request(client, *(const enum moe_buffer_kind *)buffers, values);
	if (r == 0)
		ck_assert_mem_eq(values, expected_values, BYTES);
	moe_disconnect(client);
	return r;
}

START_TEST(requests)
{
	struct moe_client *client;
	unsigned sites = 0;

	kind = _i;
	serve_with(SHAPE_OF_MOST, "bf16", 1, (const char *[]){ NULL });
	assert_ok(connect_to(daemon_under_test.socket, &client));
	for (int i = 0; i < 3; i++) /* the first use of each kind may set something up for good */
		assert_ok(run_request(client, buffer_kind(i), expected_values));
	moe_disconnect(client);

	int descriptors = baseline();
	for (int i = 0; i < 3; i++)
		sites += exhaust(visit, &(enum moe_buffer_kind){ buffer_kind(i) });
	ck_assert_uint_gt(sites, 10);
	uploaded = files_of_adapter(0);
	ck_assert_uint_gt(exhaust(visit, &(enum moe_buffer_kind){ MOE_BUFFER_HOST }), 2);
	assert_all_is_given_back(descriptors);
}
END_TEST

/* A call that cannot run directly goes through the daemon, so nearly all of these succeed. */
START_TEST(direct_calls)
{
	const enum moe_buffer_kind host = MOE_BUFFER_HOST;
	struct moe_client *client;

	kind = FAULT_MEMORY;
	call_flags = 0;
	serve_with(SHAPE_OF_MOST, "bf16", 1, (const char *[]){ "--direct", "cpu", NULL });
	assert_ok(connect_to(daemon_under_test.socket, &client));
	assert_ok(run_request(client, host, expected_values));
	moe_disconnect(client);
	ck_assert_double_eq(statistic("requests_direct"), 1);

	int descriptors = baseline();
	ck_assert_uint_gt(exhaust(visit, &host), 10);
	exhaust_again(SOURCE(basename(model_folder), NULL, model_folder));
	assert_all_is_given_back(descriptors);
}
END_TEST

/* The connection and its buffer are made with no fault armed. A call that is posted must end in any case. */
static int visit_mailbox(const void *unused)
{
	const enum fault armed = atomic_exchange(&faults->armed, FAULT_NONE);
	struct wire_mailbox mailbox;
	uint32_t id = 0;

	wire_open();
	const struct wire_layer_call call = wire_layer_call(ROWS, 1);
	assert_ok(wire_call(COMMAND(SUBMIT, submit, call.submit)));
	memcpy(expected_values, call.y, BYTES);
	memset(call.y, 0, BYTES);
	faults->armed = armed;

	int r = wire_mailbox_open(&mailbox);
	if (r == 0)
		r = wire_prepare(&mailbox, call.submit, &id);
	if (r == 0) {
		wire_post(&mailbox, id);
		r = wire_join(&mailbox, &err);
	}
	if (r == 0)
		ck_assert_mem_eq(call.y, expected_values, BYTES);
	channel_close(&wire);
	return r;
}

/* The sites are the mailbox, its page and the mapping, the check of a call, the array, the copy and the request. */
START_TEST(mailboxes)
{
	kind = FAULT_MEMORY;
	serve();
	assert_ok(visit_mailbox(NULL));

	int descriptors = baseline();
	ck_assert_uint_ge(exhaust(visit_mailbox, NULL), 7);
	assert_all_is_given_back(descriptors);
}
END_TEST

/* With the weights on the CPU, and clients' buffers on the GPU. */
START_TEST(staged_rows)
{
	struct moe_client *client;
	char model[PATH_MAX];

	kind = _i;
	placement = "rest=cpu";
	serve_with(SHAPE_OF_MOST, "bf16", 1, (const char *[]){ NULL });
	assert_ok(connect_to(daemon_under_test.socket, &client));
	assert_ok(run_request(client, MOE_BUFFER_CUDA_VMM, expected_values));
	moe_disconnect(client);

	int descriptors = baseline();
	ck_assert_uint_gt(exhaust(visit, &(enum moe_buffer_kind){ MOE_BUFFER_CUDA_VMM }), 5);
	snprintf(model, sizeof model, "%s/wider", model_folder); /* than the stage that there is */
	synthesize(model, "qwen3_moe:512,16,2,1", "--format", "bf16", "0");
	ck_assert_uint_gt(exhaust(load, SOURCE("wider", NULL, model)), 2);
	exhaust(unload, "wider");
	assert_all_is_given_back(descriptors);
}
END_TEST

/* ---- Telemetry ---- */

static size_t count_members(json_object *value)
{
	size_t n = 1;

	if (json_object_is_type(value, json_type_object)) {
		json_object_object_foreach (value, key, member)
			n += strcmp(key, "buckets") == 0 || strcmp(key, "recent") == 0 ? 1 : count_members(member);
	}
	for (size_t i = 0; json_object_is_type(value, json_type_array) && i < json_object_array_length(value); i++)
		n += count_members(json_object_array_get_idx(value, i));
	return n;
}

static size_t expected_members;

/* A document must be whole, or else refused. */
static int subscribe(const void *topic)
{
	struct moe_subscription *subscription;
	struct moe_client *client = NULL;
	char *json;

	int r = connect_to(daemon_under_test.socket, &client);
	if (r == 0)
		r = moe_subscribe(client, *(const enum moe_topic *)topic, 100000, &subscription, &err);
	if (r == 0 && (r = moe_subscription_next(subscription, MOE_FOREVER, &json, &err)) == 0) {
		json_object *root = json_tokener_parse(json);

		ck_assert_ptr_nonnull(root);
		expected_members = expected_members ?: count_members(root);
		ck_assert_uint_eq(count_members(root), expected_members);
		json_object_put(root);
		free(json);
	}
	moe_disconnect(client);
	return r;
}

static int scrape(const void *port)
{
	static const char request[] = "GET /metrics HTTP/1.0\r\n\r\n";
	static char page[1 << 16];
	const struct sockaddr_in address = { AF_INET, htons(*(const uint16_t *)port), { htonl(INADDR_LOOPBACK) } };
	int fd = socket(AF_INET, SOCK_STREAM, 0);

	ck_assert_int_eq(connect(fd, (const struct sockaddr *)&address, sizeof address), 0);
	send(fd, request, strlen(request), MSG_NOSIGNAL);

	ssize_t n = recv(fd, page, sizeof page - 1, MSG_WAITALL);
	close(fd);
	page[MAX(n, 0)] = '\0';
	if (!strstr(page, " 200 OK"))
		return -ECONNRESET;
	ck_assert(strstr(page, "moed_build_info") && strstr(page, "\nmoed_layer_z_loss{"));
	return 0;
}

START_TEST(telemetry)
{
	char log[4096];

	kind = FAULT_MEMORY;
	serve("--metrics", "0", "--recent-ms", "1000000");
	test_daemon_log(&daemon_under_test, log, sizeof log);
	const char *address = strstr(log, "127.0.0.1:");
	ck_assert_ptr_nonnull(address);
	const uint16_t port = (uint16_t)strtoul(address + strlen("127.0.0.1:"), NULL, 10);

	struct peer *peer = new_peer();
	problem_solve(new_problem(peer, .rows = 3));
	moe_disconnect(peer->client);
	peer->client = NULL;

	int descriptors = baseline();
	for (enum moe_topic topic = MOE_TOPIC_STATS; topic <= MOE_TOPIC_CLIENTS; topic++) {
		expected_members = 0;
		assert_ok(subscribe(&topic));
		ck_assert_uint_gt(exhaust(subscribe, &topic), 10);
	}
	ck_assert_uint_gt(exhaust(scrape, &port), 3);
	assert_all_is_given_back(descriptors);
}
END_TEST

/* ---- Starting ---- */

static int start(const void *arguments)
{
	struct test_daemon daemon;

	int r = test_daemon_start(&daemon, arguments, (struct error *)&err);
	if (r == 0)
		ck_assert_int_eq(test_daemon_stop(&daemon), 0);
	else
		ck_assert_msg((strstr(err.message, "exited with 1:") || strstr(err.message, "exited with 2:")) &&
				      strstr(err.message, "moed: error: ") && !strstr(err.message, "Sanitizer"),
			      "%s", err.message);
	ck_assert_int_eq(faults->mapped_bytes, 0);
	ck_assert_int_eq(faults->driver_objects, 0);
	return r;
}

START_TEST(starts)
{
	kind = _i;
	ck_assert_uint_gt(exhaust(start, (const char *[]){ "--config", "/dev/null", "--device", device, NULL }), 5);
	printf("%s: %u sites\n", tcase_name(), faults->n_sites);
}
END_TEST

int main(int argc, char **argv)
{
	if (argc != 3) {
		fputs("usage: fault_tests cpu|cuda CASES\n", stderr);
		return EXIT_FAILURE;
	}
	device = argv[1];
	cases = argv[2];
	setlinebuf(stdout);

	Suite *suite = suite_create(device);
	TCase *tests = add_tests(suite, "faults");
	const bool on_cpu = strcmp(device, "cpu") == 0;
	const int end = on_cpu ? FAULT_DRIVER : FAULT_DRIVER + 1;

	tcase_add_checked_fixture(tests, set_up, NULL);
	tcase_add_loop_test(tests, starts, FAULT_MEMORY, end);
	tcase_add_loop_test(tests, loads, FAULT_MEMORY, end);
	tcase_add_loop_test(tests, requests, FAULT_MEMORY, end);
	if (on_cpu) {
		tcase_add_test(tests, direct_calls);
		tcase_add_test(tests, mailboxes);
		tcase_add_test(tests, telemetry);
	} else {
		tcase_add_loop_test(tests, staged_rows, FAULT_MEMORY, end);
	}
	return run_suite(suite);
}
