/* A real daemon for each test, on the device named on the command line. Check forks for each test, so the state here is
 * the test's own. */
#pragma once

#include <moe.h>
#include <stdbool.h>

#include "checkpoint/checkpoint.h"
#include "common/util.h"
#include "tests/support/daemon.h"
#include "tests/support/suite.h"

/* The model of most tests: deepseek_v3, so with a shared expert and a routed_scaling_factor of 2.5. */
#define HIDDEN 72
#define EXPERTS 16
#define TOP_K 4
#define SHAPE_OF_MOST "deepseek_v3:72,40,16,4"

/* SOURCE(model, adapter, folder) */
#define SOURCE(...) (&(struct moe_source){ sizeof(struct moe_source), 0, __VA_ARGS__ })

struct peer {
	struct moe_client *client;
	struct moe_model *model;
};

extern const char *device, *placement; /* for --place, or NULL */
extern struct test_daemon daemon_under_test;
extern char model_folder[];
extern struct moe_error err;

/* A set of tests that stops the daemon and frees all that the harness made, and expects a clean exit. */
TCase *add_tests(Suite *suite, const char *name);

/* Makes a checkpoint of two layers and serves it, with any further arguments. */
#define serve_shape(shape, format, ...)                                                                                \
	serve_with(shape, format, 0, (const char *[]){ __VA_ARGS__ __VA_OPT__(, ) NULL })
#define serve(...) serve_shape(SHAPE_OF_MOST, "bf16", __VA_ARGS__)

/* The adapters have rank 16, and are called "0", "1" and so on. */
void serve_with(const char *shape, const char *format, size_t n_adapters, const char *const *arguments);

/* Makes two layers of a checkpoint, or with --lora of an adapter. */
void synthesize(const char *folder, const char *shape, const char *flag, const char *value, const char *seed);

/* Reads the files of the daemon's adapter with that number, for an upload. */
const struct moe_adapter_files *files_of_adapter(int number);

/* For a test that makes the daemon end: returns its exit status. */
int daemon_exit_status(void);

/* What is submitted between these two reaches the daemon at once, and so shares a batch. */
void pause_daemon(void);
void resume_daemon(void);

/* The served model's layer, straight from the checkpoint. */
const struct layer_desc *layer_desc(uint32_t number);

struct peer *new_peer(void);
struct peer *new_operator(void);

/* Cycles through the kinds of buffer that the daemon takes. */
enum moe_buffer_kind buffer_kind(int i);

/* Zeroed memory that is freed after the test. */
void *scratch(size_t size);

/* Release it with json_object_put(). */
struct json_object *query(struct moe_client *client, enum moe_topic topic);

/* A top-level number of the daemon's statistics. */
double statistic(const char *key);
void await_statistic(const char *key, double value);

/* The bytes of one kind of memory in the statistics, over all devices. */
uint64_t memory_for(struct peer *peer, const char *kind);

void add_operation_tests(Suite *suite);
void add_library_tests(Suite *suite);
void add_protocol_tests(Suite *suite);
void add_isolation_tests(Suite *suite);
void add_ending_tests(Suite *suite);
void add_telemetry_tests(Suite *suite);
void add_change_tests(Suite *suite);
void add_direct_tests(Suite *suite);
void add_lending_tests(Suite *suite);
void add_upload_tests(Suite *suite);
void add_mailbox_tests(Suite *suite);
void add_cuda_tests(Suite *suite);
