/* moectl synth, run as a user would, and judged through the loader and the float64 reference. */
#include <fcntl.h>
#include <math.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "checkpoint/synth/shapes.h"
#include "common/util.h"
#include "tests/checkpoint/fixture.h"
#include "tests/checkpoint/suites.h"
#include "tests/kernels/random_matrices.h"
#include "tests/kernels/reference.h"

#define ROWS 1000
#define HIDDEN 72
#define EXPERTS 16
#define TOP_K 4
#define SIZES ":72,40,16,4"

/* A failure's message is the program's standard error. */
static int run_moectl(const char *const *arguments, struct error *err)
{
	const char *program = getenv("MOECTL");
	posix_spawn_file_actions_t actions;
	char output[sizeof err->message] = "";
	int status;
	pid_t pid;

	if (!program)
		return error_set(err, -EINVAL, "MOECTL is not set");
	posix_spawn_file_actions_init(&actions);
	posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "out", O_WRONLY | O_CREAT | O_TRUNC, 0600);
	posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "err", O_WRONLY | O_CREAT | O_TRUNC, 0600);
	ck_assert_int_eq(posix_spawn(&pid, program, &actions, NULL, (char *const *)arguments, environ), 0);
	posix_spawn_file_actions_destroy(&actions);
	ck_assert_int_eq(waitpid(pid, &status, 0), pid);
	ck_assert(WIFEXITED(status));
	if (WEXITSTATUS(status) == 0)
		return 0;

	int fd = open("err", O_RDONLY | O_CLOEXEC);
	ck_assert_int_gt(read(fd, output, sizeof output - 1), 0);
	close(fd);
	return error_set(err, -EINVAL, "%s", output);
}

#define SYNTH(...) run_moectl((const char *[]){ "moectl", "synth", __VA_ARGS__, NULL }, &err)

static const struct {
	const char *shape, *format;
	uint32_t shared_width, groups;
	float scale;
} customs[] = {
	{ "mixtral" SIZES, "bf16", 0, 1, 1 },	      { "qwen2_moe" SIZES, "f16", 40, 1, 1 },
	{ "qwen3_moe" SIZES, "f32", 0, 1, 1 },	      { "olmoe" SIZES, "bf16", 0, 1, 1 },
	{ "granitemoe" SIZES, "f16", 0, 1, 1 },	      { "deepseek_v2" SIZES, "f32", 40, 4, 2.5f },
	{ "deepseek_v3" SIZES, "bf16", 40, 4, 2.5f }, { "glm4_moe" SIZES, "f16", 40, 4, 2.5f },
	{ "gpt_oss" SIZES, "f32", 0, 1, 1 },
};

static void assert_well_scaled(const struct layer_desc *desc)
{
	static float x[ROWS * HIDDEN];
	static double y[ROWS * HIDDEN], weights[ROWS * TOP_K];
	static int32_t ids[ROWS * TOP_K];
	unsigned short state[3] = { 1, 2, 3 };
	double power = 0, counts[EXPERTS] = { 0 };
	struct error err;

	for (size_t i = 0; i < ARRAY_SIZE(x); i++)
		x[i] = (float)((erand48(state) - 0.5) * sqrt(12));
	assert_ok(reference_layer(desc, x, ROWS, y, &(struct reference_routing){ ids, weights }, &err));
	for (size_t i = 0; i < ARRAY_SIZE(y); i++)
		power += y[i] * y[i] / (ROWS * HIDDEN);
	ck_assert_msg(sqrt(power) > 0.3 && sqrt(power) < 3, "the output's RMS is %g", sqrt(power));

	for (size_t i = 0; i < ARRAY_SIZE(ids); i++)
		counts[ids[i]]++;
	for (size_t i = 0; i < EXPERTS; i++)
		ck_assert_double_eq_tol(counts[i] * EXPERTS / (ROWS * TOP_K), 1, 0.35);
}

START_TEST(custom_shape_of_each_family)
{
	struct error err;

	assert_ok(SYNTH("--shape", customs[_i].shape, "--format", customs[_i].format, "--layers", "2", "new/folder"));

	struct opened opened = open_layer("new/folder", 1);
	const struct layer_desc *desc = &opened.layer->desc;
	ck_assert_ptr_eq(strstr(customs[_i].shape, model_config_family(checkpoint_config(opened.checkpoint))),
			 customs[_i].shape);
	ck_assert(desc->hidden == HIDDEN && desc->routed.width == 40 && desc->routed.count == EXPERTS);
	ck_assert_uint_eq(desc->router.top_k, TOP_K);
	ck_assert_int_eq(desc->routed.gate.dtype, dtype_from_name(customs[_i].format));
	ck_assert_uint_eq(desc->shared.width, customs[_i].shared_width);
	ck_assert_uint_eq(desc->router.n_groups, customs[_i].groups);
	ck_assert_float_eq(desc->router.scale, customs[_i].scale);
	assert_well_scaled(desc);
	close_layer(opened);
}
END_TEST

START_TEST(every_family_loads_what_it_writes)
{
	for (const struct model_family *family = family_table; family->model_types[0]; family++) {
		char shape[64];
		struct error err;

		snprintf(shape, sizeof shape, "%s:64,32,8,%u", family->model_types[0],
			 family->fixed_top_k ? family->fixed_top_k : 2);
		assert_ok(SYNTH("--shape", shape, FOLDER));

		struct opened opened = open_layer(FOLDER, 0);
		ck_assert_uint_eq(layer_experts(&opened.layer->desc), family->identity_key ? 12 : 8);
		close_layer(opened);
	}
}
END_TEST

static const char *const others[][3] = {
	{ "deepseek_v4" SIZES, "fp8", "FP8" },
	{ "ernie4_5_moe" SIZES, "fp8-tensor", "FP8" },
	{ "gemma4" SIZES, "fp8-channel", "FP8" },
	{ "generic_moe" SIZES, "int8", "INT8" },
	{ "glm_moe_dsa" SIZES, "int4", "INT4" },
	{ "granitemoehybrid" SIZES, "fp8-tensor", "FP8" },
	{ "lfm2_moe" SIZES, "int4-asym", "INT4" },
	{ "llama4" SIZES, "gptq", "INT4" },
	{ "minimax_m2" SIZES, "gptq-act-order", "INT4" },
	{ "nemotron_h" SIZES, "awq", "INT4" },
	{ "phimoe:72,40,16,2", "w4a8", "INT4" },
	{ "qwen3_5_moe" SIZES, "mxfp4", "MXFP4" },
	{ "qwen3_next" SIZES, "nvfp4", "NVFP4" },
	{ "qwen3_vl_moe" SIZES, "nvfp4-ct", "NVFP4" },
	{ "switch_transformers:72,40,16,1", "bf16", "BF16" },
	{ "gpt_oss:72,40,16,4", "mxfp4", "MXFP4" },
};

START_TEST(every_other_family_and_format)
{
	static float x[ROWS * HIDDEN];
	static double y[ROWS * HIDDEN];
	static int32_t ids[ROWS];
	uint64_t state = 1;
	double power = 0;
	struct error err;

	assert_ok(SYNTH("--shape", others[_i][0], "--format", others[_i][1], "--layers", "2", FOLDER));

	struct opened opened = open_layer(FOLDER, 1);
	ck_assert_str_eq(opened.layer->format, others[_i][2]);
	random_fill(x, ARRAY_SIZE(x), 1, &state);
	assert_ok(reference_experts(&opened.layer->desc, x, ROWS, 1, ids, NULL, y, &err));
	for (size_t i = 0; i < ARRAY_SIZE(y); i++)
		power += y[i] * y[i] / (ROWS * HIDDEN);
	ck_assert_msg(sqrt(power) > 0.3 && sqrt(power) < 3, "an expert's RMS is %g", sqrt(power));
	close_layer(opened);
}
END_TEST

static const char *const edges[] = {
	"deepseek_v3:1,1,1,1", "deepseek_v3:3,5,7,7", "deepseek_v3:3,5,8,5",
	"deepseek_v2:3,5,4,2", "gpt_oss:3,1,4096,32",
};

START_TEST(awkward_sizes_load)
{
	struct error err;

	assert_ok(SYNTH("--shape", edges[_i], FOLDER));
	assert_ok(open_all(FOLDER, &err));
}
END_TEST

/* The published shapes are too large to write here. */
START_TEST(every_listed_name_is_a_shape)
{
	struct synth_shape shape;
	struct error list, err;
	int count = 0;

	ck_assert_int_lt(synth_shape_parse("?", &shape, &list), 0);
	char *rest = strstr(list.message, "tiny, ");
	ck_assert_ptr_nonnull(rest);
	for (const char *name; (name = strtok_r(NULL, ", ", &rest)) && strcmp(name, "or") != 0; count++) {
		assert_ok(synth_shape_parse(name, &shape, &err));
		ck_assert_uint_eq(shape.experts % MAX(shape.groups, 1), 0);
		ck_assert_int_eq(shape.shared > 0, shape.family.shared.modules[0] != NULL);
		ck_assert_int_eq(shape.scale > 0, shape.family.default_scale > 0);
	}
	ck_assert_int_gt(count, 10);
}
END_TEST

static uint64_t tiny_fingerprint(const char *seed, const char *layers, uint32_t number)
{
	struct error err;

	assert_ok(SYNTH("--shape", "tiny", "--seed", seed, "--layers", layers, FOLDER));

	struct opened opened = open_layer(FOLDER, number);
	uint64_t fingerprint = opened.layer->fingerprint;
	close_layer(opened);
	return fingerprint;
}

START_TEST(seed_decides_and_own_folder_is_replaced)
{
	uint64_t first = tiny_fingerprint("7", "1", 0);

	ck_assert_uint_eq(tiny_fingerprint("7", "3", 0), first);
	ck_assert_uint_ne(tiny_fingerprint("7", "3", 1), first);
	ck_assert_uint_ne(tiny_fingerprint("8", "1", 0), first);
}
END_TEST

START_TEST(other_checkpoint_is_kept)
{
	struct fixture fixture = fixture_make(FORM_QWEN3, SMALL, DTYPE_BF16);
	struct error err;

	fixture_save(&fixture, 1);
	assert_fails(SYNTH("--shape", "tiny", FOLDER), "which moectl synth did not make");

	struct opened opened = open_layer(FOLDER, 0);
	fixture_verify(&fixture, 0, &opened.layer->desc);
	close_layer(opened);

	ck_assert_int_eq(unlink(FOLDER "/config.json"), 0);
	assert_fails(SYNTH("--shape", "tiny", FOLDER), "holds model.safetensors");
}
END_TEST

START_TEST(bad_request_writes_nothing)
{
	struct error err;

	assert_fails(SYNTH(FOLDER), "--shape is required");
	assert_fails(SYNTH("--shape", "qwen", FOLDER), "qwen3-30b, qwen3-235b");
	assert_fails(SYNTH("--shape", "llama:8,8,8,2", FOLDER), "\"llama\" is not served");
	assert_fails(SYNTH("--shape", "olmoe:8,8,8", FOLDER), "is not FAMILY:H,I,E,K");
	assert_fails(SYNTH("--shape", "olmoe:8,8,8,2,", FOLDER), "is not FAMILY:H,I,E,K");
	assert_fails(SYNTH("--shape", "olmoe:8,-8,8,2", FOLDER), "is not FAMILY:H,I,E,K");
	assert_fails(SYNTH("--shape", "olmoe:0,8,8,2", FOLDER), "hidden_size is 0");
	assert_fails(SYNTH("--shape", "olmoe:8,8,8,9", FOLDER), "only 8 experts");
	assert_fails(SYNTH("--shape", "tiny", "--format", "i32", FOLDER), "choose one of bf16, f16, f32, fp8");
	assert_fails(SYNTH("--shape", "dbrx:64,64,4,2", "--format", "gptq-act-order", FOLDER),
		     "every expert in one tensor");
	assert_fails(SYNTH("--shape", "dbrx:64,64,4,2", "--lora", "4", FOLDER), "every expert in one tensor");
	assert_fails(SYNTH("--shape", "tiny", "--format", "fp8", "--lora", "4", FOLDER), "an adapter is bf16");
	assert_fails(SYNTH("--shape", "olmoe:1,1,8192,2", "--layers", "32", FOLDER), "ask for fewer layers");
	ck_assert_int_ne(access(FOLDER, F_OK), 0);
}
END_TEST

TCase *synth_tests(void)
{
	TCase *tests = tcase_create("synth");

	tcase_add_loop_test(tests, custom_shape_of_each_family, 0, ARRAY_SIZE(customs));
	tcase_add_test(tests, every_family_loads_what_it_writes);
	tcase_add_loop_test(tests, every_other_family_and_format, 0, ARRAY_SIZE(others));
	tcase_add_loop_test(tests, awkward_sizes_load, 0, ARRAY_SIZE(edges));
	tcase_add_test(tests, every_listed_name_is_a_shape);
	tcase_add_test(tests, seed_decides_and_own_folder_is_replaced);
	tcase_add_test(tests, other_checkpoint_is_kept);
	tcase_add_test(tests, bad_request_writes_nothing);
	return tests;
}
