#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "checkpoint/lora/adapter_config.h"
#include "common/json_file.h"
#include "common/util.h"
#include "tests/checkpoint/fixture.h"
#include "tests/checkpoint/suites.h"

#define CASE(name) CONFORMANCE_DIR "/cases/" name "/model"
#define ADAPTER(name) CONFORMANCE_DIR "/cases/" name "/adapter"
#define WEIGHTS FOLDER "/model.safetensors"
#define MANY ((struct sizes){ .hidden = 64, .width = 32, .experts = 128, .layers = 1 })
#define WIDE ((struct sizes){ .hidden = 512, .width = 64, .experts = 4, .layers = 1 })

/* Gives that of the first MoE layer. */
static uint64_t identity_in_mode(const char *folder, enum layer_mode mode)
{
	struct opened opened;
	uint64_t identity;
	struct error err;
	size_t count;

	assert_ok(checkpoint_open(folder, &opened.checkpoint, &err));
	assert_ok(checkpoint_layer_open_as(opened.checkpoint,
					   *model_config_layers(checkpoint_config(opened.checkpoint), &count), mode,
					   &opened.layer, &err));
	assert_ok(checkpoint_layer_identity(opened.layer, &identity, &err));
	close_layer(opened);
	return identity;
}

static uint64_t identity_of(const char *folder)
{
	return identity_in_mode(folder, LAYER_HEADERS_ONLY);
}

static uint64_t adapter_identity_of(const char *model, const char *folder)
{
	struct checkpoint_adapter *adapter;
	struct checkpoint *checkpoint;
	struct error err;

	assert_ok(checkpoint_open(model, &checkpoint, &err));
	assert_ok(adapter_open(checkpoint_config(checkpoint), folder, &adapter, &err));
	uint64_t identity = adapter->identity;
	adapter_close(adapter);
	checkpoint_close(checkpoint);
	return identity;
}

static uint64_t save_and_identify(struct fixture fixture, const char *patch, uint32_t shards)
{
	scratch_enter();
	fixture_configure(&fixture, patch);
	fixture_save(&fixture, shards);
	return identity_of(FOLDER);
}

static void copy_file(const char *folder, const char *name)
{
	char *from = path_join(folder, name), *to = path_join(FOLDER, name);
	struct error err;
	struct file file;

	mkdir(FOLDER, 0700);
	assert_ok(file_open(&file, from, &err));
	void *bytes = malloc(file.size);
	assert_ok(file_read(&file, 0, file.size, bytes, &err));
	write_bytes(to, bytes, file.size);
	file_close(&file);
	free(bytes);
	free(to);
	free(from);
}

/* Sets a key of a JSON file, within the object `parent` unless that is NULL. */
static void set_key(const char *path, const char *parent, const char *key, const char *value)
{
	json_object *root;
	struct error err;

	assert_ok(json_file_load(path, &root, &err));
	json_object_object_add(parent ? json_object_object_get(root, parent) : root, key, json_tokener_parse(value));
	write_text(path, json_show(root));
	json_object_put(root);
}

/* Names `count` runs of `size` bytes within a tensor, which start `stride` apart. */
struct runs {
	uint64_t start, size, stride, count;
};

/* Changes a bit in each of those bytes, in the file. A second call changes them back. */
static void flip(const struct tensor *tensor, struct runs runs)
{
	const ssize_t size = (ssize_t)tensor->size;
	int fd = open(tensor->file->path, O_RDWR | O_CLOEXEC);
	uint8_t *bytes = malloc(size);

	ck_assert(pread(fd, bytes, size, (off_t)tensor->offset) == size);
	for (uint64_t i = 0; i < runs.count * runs.size; i++)
		bytes[runs.start + i / runs.size * runs.stride + i % runs.size] ^= 1;
	ck_assert(pwrite(fd, bytes, size, (off_t)tensor->offset) == size);
	close(fd);
	free(bytes);
}

/* FOLDER is a model, or else an adapter of `model`. */
static uint64_t identify(const char *model)
{
	return model ? adapter_identity_of(model, FOLDER) : identity_of(FOLDER);
}

static void assert_noticed(const char *model, uint64_t original, const struct tensor *tensor, struct runs runs)
{
	flip(tensor, runs);
	ck_assert_msg(original != identify(model), "%s changed unnoticed from byte %zu on", tensor->name,
		      (size_t)runs.start);
	flip(tensor, runs);
}

static struct safetensors *open_tensors(const char *path)
{
	struct safetensors *file;
	struct error err;

	assert_ok(safetensors_open(path, &file, &err));
	return file;
}

/* Changes each tensor that matches, one expert's share at a time. */
static void assert_each_noticed(const char *model, const char *path, const char *pattern)
{
	struct safetensors *file = open_tensors(path);
	const uint64_t original = identify(model);
	size_t tried = 0;

	for (const struct tensor *tensor = file->tensors; tensor < file->tensors + file->count; tensor++) {
		uint64_t shares = tensor->shape.rank > 2 ? tensor->shape.dims[0] : 1, size = tensor->size / shares;

		for (uint64_t i = 0; i < shares && fnmatch(pattern, tensor->name, FNM_EXTMATCH) == 0; i++, tried++)
			assert_noticed(model, original, tensor, (struct runs){ i * size, size, 0, 1 });
	}
	ck_assert_uint_ge(tried, 8);
	safetensors_close(file);
}

/* Clients compare their values with those of daemons of other releases, so these must never change. */
static const struct {
	const char *folder;
	uint64_t identity;
} released[] = {
	{ CASE("awq_int4"), UINT64_C(0xea4aad7354b97d68) },
	{ CASE("deepseek_v3"), UINT64_C(0xcce877da42490455) },
	{ CASE("deepseek_v4"), UINT64_C(0xd515f836fc21ec51) },
	{ CASE("fp8_block"), UINT64_C(0x4dba07794722ae72) },
	{ CASE("gemma4"), UINT64_C(0x6f13e8025f5827d7) },
	{ CASE("gpt_oss"), UINT64_C(0x26f5237c2d9ec37e) },
	{ CASE("gptq_int4"), UINT64_C(0x04ced61a326f4548) },
	{ CASE("int8_ct"), UINT64_C(0xa82de8a86c920367) },
	{ CASE("llama4"), UINT64_C(0x0a2f3b13863bd34c) },
	{ CASE("mxfp4"), UINT64_C(0x861eccaae806f667) },
	{ CASE("nemotron_h_latent"), UINT64_C(0x465f5c5e1c8de3c4) },
	{ CASE("nvfp4_modelopt"), UINT64_C(0xec0a0a39f867f207) },
	{ CASE("phimoe"), UINT64_C(0xc2aaa332c7e159cc) },
	{ CASE("switch_transformers"), UINT64_C(0x2007c4da29dfd6e6) },
};

START_TEST(keeps_its_value_in_every_mode)
{
	for (enum layer_mode mode = LAYER_EXACT; mode <= LAYER_HEADERS_ONLY; mode++)
		ck_assert_uint_eq(identity_in_mode(released[_i].folder, mode), released[_i].identity);
}
END_TEST

START_TEST(ignores_what_the_layer_does_not_depend_on)
{
	const char *same_rules = "{'vocab_size': 5, 'transformers_version': '9', 'hidden_act': 'swish', "
				 "'routed_scaling_factor': 1.0}";
	struct fixture more = fixture_make(FORM_GLM4, SMALL, DTYPE_BF16);

	fixture_put(&more, "lm_head.weight", DTYPE_F32, SHAPE(5, 19));
	ck_assert_uint_eq(save_and_identify(fixture_make(FORM_GLM4, SMALL, DTYPE_BF16), "{}", 1),
			  save_and_identify(more, same_rules, 4));
}
END_TEST

static const enum form forms[] = { FORM_GLM4, FORM_DEEPSEEK_V3_FUSED };

START_TEST(sees_each_tensor_of_each_of_128_experts)
{
	save_and_identify(fixture_make(forms[_i], MANY, DTYPE_BF16), "{}", 1);
	assert_each_noticed(NULL, WEIGHTS, "*");
}
END_TEST

static const char *const with_more_tensors[][2] = {
	{ CASE("gptq_int4_desc_act"), "*.layers.0.@(mlp|block_sparse_moe).*" },
	{ CASE("nvfp4_ct"), "*.layers.0.mlp.*" },
	{ CASE("mxfp4"), "*.layers.0.mlp.*" },
	{ CASE("gemma4"), "*.layers.0.@(experts.|mlp.|router.|p*_feedforward_layernorm_)*" },
};

START_TEST(sees_scales_zeros_biases_and_norms)
{
	copy_file(with_more_tensors[_i][0], "config.json");
	copy_file(with_more_tensors[_i][0], "model.safetensors");
	assert_each_noticed(NULL, WEIGHTS, with_more_tensors[_i][1]);
}
END_TEST

/* Families put gate and up in the two halves of the rows or of the columns, or let them take turns. */
START_TEST(sees_either_half_of_a_fused_matrix)
{
	const uint64_t original = save_and_identify(fixture_make(FORM_QWEN3_FUSED, WIDE, DTYPE_BF16), "{}", 1);
	struct safetensors *file = open_tensors(WEIGHTS);
	const struct tensor *tensor = safetensors_find(file, "model.layers.0.mlp.experts.gate_up_proj");
	const uint64_t matrix = tensor->size / WIDE.experts, row = 2 * WIDE.hidden;
	const uint64_t periods[] = { matrix, 2 * row, row, 2 * sizeof(uint16_t) };

	for (uint64_t half = 0; half < 2 * WIDE.experts; half++)
		for (const uint64_t *period = periods; period < periods + ARRAY_SIZE(periods); period++)
			assert_noticed(NULL, original, tensor,
				       (struct runs){ half / 2 * matrix + half % 2 * *period / 2, *period / 2, *period,
						      matrix / *period });
	safetensors_close(file);
}
END_TEST

static const struct {
	enum form form;
	const char *patch;
} other_rules[] = {
	{ FORM_DEEPSEEK_V3, "{'routed_scaling_factor': 1.5}" },
	{ FORM_DEEPSEEK_V3, "{'norm_topk_prob': false}" },
	{ FORM_DEEPSEEK_V3, "{'num_experts_per_tok': 3}" },
	{ FORM_DEEPSEEK_V3, "{'n_group': 2}" },
	{ FORM_DEEPSEEK_V3, "{'hidden_act': 'gelu'}" },
	{ FORM_GPT_OSS, "{'swiglu_limit': 6}" },
	{ FORM_GPT_OSS, "{'swiglu_alpha': 1.5}" },
};

START_TEST(sees_other_arithmetic)
{
	ck_assert_uint_ne(
		save_and_identify(fixture_make(other_rules[_i].form, SMALL, DTYPE_BF16), "{}", 1),
		save_and_identify(fixture_make(other_rules[_i].form, SMALL, DTYPE_BF16), other_rules[_i].patch, 1));
}
END_TEST

/* The two versions of GPTQ have the same tensors, and zero points that differ by one. */
START_TEST(sees_another_reading_of_the_same_codes)
{
	copy_file(CASE("gptq_int4"), "config.json");
	copy_file(CASE("gptq_int4"), "model.safetensors");
	ck_assert_uint_eq(identity_of(FOLDER), identity_of(CASE("gptq_int4")));
	set_key(FOLDER "/config.json", "quantization_config", "checkpoint_format", "'gptq_v2'");
	ck_assert_uint_ne(identity_of(FOLDER), identity_of(CASE("gptq_int4")));
}
END_TEST

START_TEST(reads_256_bytes_of_each_matrix)
{
	const uint64_t samples = 256 * (3 + 1) * MANY.experts, router_rows = 2 * 2 * MANY.hidden, counting = 256;
	uint64_t identity;
	struct error err;

	save_and_identify(fixture_make(FORM_QWEN3, MANY, DTYPE_BF16), "{}", 1);
	struct opened opened = open_layer(FOLDER, 0);
	uint64_t before = bytes_read();
	assert_ok(checkpoint_layer_identity(opened.layer, &identity, &err));
	ck_assert_uint_le(bytes_read() - before, samples + router_rows + counting);
	close_layer(opened);
}
END_TEST

static void copy_adapter(const char *folder)
{
	copy_file(folder, "adapter_config.json");
	copy_file(folder, ADAPTER_WEIGHTS_FILE);
}

START_TEST(sees_each_tensor_of_an_adapter_and_its_alpha)
{
	const char *model = CASE("lora_per_expert");

	copy_adapter(ADAPTER("lora_per_expert"));
	assert_each_noticed(model, FOLDER "/" ADAPTER_WEIGHTS_FILE, "*.experts.*");
	ck_assert_uint_eq(adapter_identity_of(model, FOLDER), adapter_identity_of(model, ADAPTER("lora_per_expert")));
	set_key(FOLDER "/adapter_config.json", NULL, "lora_alpha", "77");
	ck_assert_uint_ne(adapter_identity_of(model, FOLDER), adapter_identity_of(model, ADAPTER("lora_per_expert")));
}
END_TEST

/* An expert has consecutive rows of A, and every nth column of B. */
START_TEST(sees_each_expert_of_a_fused_adapter)
{
	const char *model = CASE("lora_fused_qwen3");
	const uint32_t experts = 8;

	copy_adapter(ADAPTER("lora_fused_qwen3"));
	const uint64_t original = identify(model);
	ck_assert_uint_eq(original, UINT64_C(0x8cb816c72bd66a76));

	struct safetensors *file = open_tensors(FOLDER "/" ADAPTER_WEIGHTS_FILE);
	for (const struct tensor *tensor = file->tensors; tensor < file->tensors + file->count; tensor++) {
		uint64_t size = strstr(tensor->name, "lora_A") ? tensor->size / experts : dtype_size(tensor->dtype);

		for (uint32_t i = 0; i < experts && strstr(tensor->name, ".experts."); i++)
			assert_noticed(model, original, tensor,
				       (struct runs){ i * size, size, experts * size, tensor->size / experts / size });
	}
	safetensors_close(file);
}
END_TEST

/* Each shard is a link, as in the Hugging Face cache, and only the file behind it changes. */
START_TEST(files_hash_sees_shards_in_subfolders)
{
	static const char *const folders[] = { "m", "m/a", "m/a/b", "m/a/b/c" };
	char blob[PATH_MAX], shard[PATH_MAX];

	for (int i = 0; i <= _i; i++)
		ck_assert_int_eq(mkdir(folders[i], 0700), 0);
	write_text("m/config.json", "{}");
	write_text("blob", "old");
	ck_assert_ptr_nonnull(realpath("blob", blob));
	snprintf(shard, sizeof shard, "%s/shard.safetensors", folders[_i]);
	ck_assert_int_eq(symlink(blob, shard), 0);
	ck_assert_int_eq(symlink(".", "m/loop"), 0);

	const uint64_t before = checkpoint_files_hash("m");
	write_text("m/README.md", "is not read");
	ck_assert_uint_ne(before, 0);
	ck_assert_uint_eq(checkpoint_files_hash("m"), before);
	write_text("blob", "newer");
	ck_assert_uint_ne(checkpoint_files_hash("m"), before);

	const uint64_t after = checkpoint_files_hash("m");
	write_text("m/.hidden.safetensors", "an index may name it");
	ck_assert_uint_ne(checkpoint_files_hash("m"), after);
}
END_TEST

TCase *identity_tests(void)
{
	TCase *tests = tcase_create("identity");

	tcase_add_loop_test(tests, keeps_its_value_in_every_mode, 0, ARRAY_SIZE(released));
	tcase_add_test(tests, ignores_what_the_layer_does_not_depend_on);
	tcase_add_loop_test(tests, sees_each_tensor_of_each_of_128_experts, 0, ARRAY_SIZE(forms));
	tcase_add_loop_test(tests, sees_scales_zeros_biases_and_norms, 0, ARRAY_SIZE(with_more_tensors));
	tcase_add_test(tests, sees_either_half_of_a_fused_matrix);
	tcase_add_loop_test(tests, sees_other_arithmetic, 0, ARRAY_SIZE(other_rules));
	tcase_add_test(tests, sees_another_reading_of_the_same_codes);
	tcase_add_test(tests, reads_256_bytes_of_each_matrix);
	tcase_add_test(tests, sees_each_tensor_of_an_adapter_and_its_alpha);
	tcase_add_test(tests, sees_each_expert_of_a_fused_adapter);
	tcase_add_loop_test(tests, files_hash_sees_shards_in_subfolders, 0, 4);
	return tests;
}
