#include "tests/e2e/harness.h"

#include <json-c/json.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/support/synth.h"

#define N_LAYERS 2
#define TEST_TIMEOUT_S 240

const char *device, *placement;
struct test_daemon daemon_under_test;
char model_folder[] = "/tmp/moed-model-XXXXXX";
struct moe_error err;

static struct checkpoint *checkpoint;
static struct checkpoint_layer *layers[N_LAYERS];
static struct peer peers[64], *observer;
static size_t n_peers;
static void *blocks[4096];
static size_t n_blocks;

static void tear_down(void)
{
	while (n_peers)
		moe_disconnect(peers[--n_peers].client);
	while (n_blocks)
		free(blocks[--n_blocks]);
	for (size_t i = 0; i < N_LAYERS; i++)
		if (layers[i])
			checkpoint_layer_close(layers[i]);
	if (checkpoint) {
		checkpoint_close(checkpoint);
		test_remove_folder(model_folder);
	}
	if (daemon_under_test.pid)
		ck_assert_int_eq(test_daemon_stop(&daemon_under_test), 0);
}

TCase *add_tests(Suite *suite, const char *name)
{
	TCase *tests = tcase_create(name);

	tcase_set_timeout(tests, TEST_TIMEOUT_S);
	tcase_add_checked_fixture(tests, NULL, tear_down);
	suite_add_tcase(suite, tests);
	return tests;
}

void synthesize(const char *folder, const char *shape, const char *flag, const char *value, const char *seed)
{
	const char *flags[] = { "--shape", shape, flag, value, "--seed", seed, "--layers", "2", folder, NULL };

	assert_ok(test_synth(flags, (struct error *)&err));
}

static const void *read_adapter_file(int number, const char *name, size_t *ret_size)
{
	char path[PATH_MAX];
	struct file file;

	snprintf(path, sizeof path, "%s/%d/%s", model_folder, number, name);
	assert_ok(file_open(&file, path, (struct error *)&err));

	void *data = scratch(*ret_size = file.size);
	assert_ok(file_read(&file, 0, file.size, data, (struct error *)&err));
	file_close(&file);
	return data;
}

const struct moe_adapter_files *files_of_adapter(int number)
{
	struct moe_adapter_files *files = scratch(sizeof *files);

	files->size = sizeof *files;
	files->config = read_adapter_file(number, "adapter_config.json", &files->config_size);
	files->weights = read_adapter_file(number, "adapter_model.safetensors", &files->weights_size);
	return files;
}

void serve_with(const char *shape, const char *format, size_t n_adapters, const char *const *arguments)
{
	const char *all[32] = { "--model",
				model_folder,
				"--device",
				device,
				"--max-batch-tokens",
				"512",
				"--max-host-buffer-mib",
				"65536" /* for endless requests, on any machine */ };

	size_t n = 8;

	ck_assert_ptr_nonnull(mkdtemp(model_folder));
	synthesize(model_folder, shape, "--format", format, "0");
	for (size_t i = 0; i < n_adapters; i++) {
		char *folder = scratch(PATH_MAX);

		snprintf(folder, PATH_MAX, "%s/%zu", model_folder, i);
		synthesize(folder, shape, "--lora", "16", basename(folder));
		all[n++] = "--adapter";
		all[n++] = folder;
	}
	if (placement) {
		all[n++] = "--place";
		all[n++] = placement;
	}
	while (*arguments)
		all[n++] = *arguments++;
	assert_ok(checkpoint_open(model_folder, &checkpoint, (struct error *)&err));
	assert_ok(test_daemon_start(&daemon_under_test, all, (struct error *)&err));
}

int daemon_exit_status(void)
{
	int status = test_daemon_wait(&daemon_under_test);

	daemon_under_test.pid = 0;
	return status;
}

void pause_daemon(void)
{
	int status;

	kill(daemon_under_test.pid, SIGSTOP);
	ck_assert(waitpid(daemon_under_test.pid, &status, WUNTRACED) > 0 && WIFSTOPPED(status));
}

void resume_daemon(void)
{
	kill(daemon_under_test.pid, SIGCONT);
}

const struct layer_desc *layer_desc(uint32_t number)
{
	if (!layers[number])
		assert_ok(checkpoint_layer_open_as(checkpoint, number, LAYER_EXACT, &layers[number],
						   (struct error *)&err));
	return &layers[number]->desc;
}

static struct peer *connect_to(const char *socket)
{
	const struct moe_connect_options options = { sizeof options, MOE_FOREVER };

	ck_assert_uint_lt(n_peers, ARRAY_SIZE(peers));
	struct peer *peer = &peers[n_peers++];
	assert_ok(moe_connect(socket, &options, &peer->client, &err));
	assert_ok(moe_model_open(peer->client, basename(model_folder), &peer->model, &err));
	return peer;
}

struct peer *new_peer(void)
{
	return connect_to(daemon_under_test.socket);
}

struct peer *new_operator(void)
{
	return connect_to(daemon_under_test.admin_socket);
}

enum moe_buffer_kind buffer_kind(int i)
{
	return strcmp(device, "cpu") == 0 ? MOE_BUFFER_HOST : MOE_BUFFER_HOST + i % 3;
}

void *scratch(size_t size)
{
	ck_assert_uint_lt(n_blocks, ARRAY_SIZE(blocks));
	void *block = blocks[n_blocks++] = calloc(1, size + 1);
	ck_assert_ptr_nonnull(block);
	return block;
}

json_object *query(struct moe_client *client, enum moe_topic topic)
{
	char *json;

	assert_ok(moe_query(client, topic, &json, &err));
	json_object *root = json_tokener_parse(json);
	free(json);
	return root;
}

double statistic(const char *key)
{
	if (!observer)
		observer = new_peer();

	json_object *root = query(observer->client, MOE_TOPIC_STATS), *value;
	ck_assert(json_object_object_get_ex(root, key, &value));
	double number = json_object_get_double(value);
	json_object_put(root);
	return number;
}

void await_statistic(const char *key, double value)
{
	while (statistic(key) != value) /* bounded by the test's timeout */
		usleep(2000);
}

uint64_t memory_for(struct peer *peer, const char *kind)
{
	json_object *root = query(peer->client, MOE_TOPIC_STATS), *uses = json_object_object_get(root, "memory");
	uint64_t bytes = 0;

	for (size_t i = 0; i < json_object_array_length(uses); i++) {
		json_object *use = json_object_array_get_idx(uses, i);

		if (strcmp(json_object_get_string(json_object_object_get(use, "kind")), kind) == 0)
			bytes += json_object_get_uint64(json_object_object_get(use, "bytes"));
	}
	json_object_put(root);
	return bytes;
}
