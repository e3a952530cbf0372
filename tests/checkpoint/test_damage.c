/* Folders as downloads, caches and other programs leave them. */
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/util.h"
#include "tests/checkpoint/fixture.h"
#include "tests/checkpoint/suites.h"

#define CONFIG FOLDER "/config.json"
#define WEIGHTS FOLDER "/model.safetensors"
#define INDEX FOLDER "/model.safetensors.index.json"
#define SHARD FOLDER "/shard-1.safetensors"
#define LFS_POINTER "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 4\n"
#define NESTED "[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[["

static struct fixture save(enum form form, uint32_t shards)
{
	struct fixture fixture = fixture_make(form, SMALL, DTYPE_BF16);

	fixture_save(&fixture, shards);
	return fixture;
}

static off_t size_of(const char *path)
{
	struct stat status;

	ck_assert_int_eq(stat(path, &status), 0);
	return status.st_size;
}

/* No text removes the file. */
static const struct {
	uint32_t shards;
	const char *path, *text, *cause;
} replacements[] = {
	{ 1, CONFIG, NULL, CONFIG " is missing" },
	{ 1, CONFIG, "", CONFIG " is empty" },
	{ 1, CONFIG, LFS_POINTER, CONFIG " is a Git LFS pointer" },
	{ 1, CONFIG, "{\"model_type\": \"qw", CONFIG ": the JSON ends early" },
	{ 1, CONFIG, "{\n\"a\": 1\n\"b\": 2}", CONFIG ": invalid JSON on line 3" },
	{ 1, CONFIG, "{} {}", CONFIG ": invalid JSON on line 1" },
	{ 1, CONFIG, "{\"a\": 1,\n}", CONFIG ": invalid JSON on line 2: unexpected character" },
	{ 1, CONFIG, "{\"a\" 1}", CONFIG ": invalid JSON on line 1: object property name separator ':' expected" },
	{ 1, CONFIG, "{\"a\": [1,]}", CONFIG ": invalid JSON on line 1" },
	{ 1, CONFIG, "[]", CONFIG ": expected one JSON object" },
	{ 1, CONFIG, "{\"a\":" NESTED NESTED, "nesting too deep" },
	{ 1, CONFIG, "\xff\xfe{", CONFIG " looks like UTF-16" },
	{ 1, WEIGHTS, NULL, FOLDER " has neither model.safetensors nor model.safetensors.index.json" },
	{ 1, WEIGHTS, "", WEIGHTS " is empty" },
	{ 1, WEIGHTS, LFS_POINTER, WEIGHTS " is a Git LFS pointer" },
	{ 1, WEIGHTS, "<!DOCTYPE html>", WEIGHTS " is not a safetensors file" },
	{ 3, SHARD, NULL, "was not downloaded: " SHARD " is missing" },
	{ 3, SHARD, "", SHARD " is empty" },
	{ 3, SHARD, LFS_POINTER, SHARD " is a Git LFS pointer" },
	{ 3, INDEX, LFS_POINTER, INDEX " is a Git LFS pointer" },
	{ 3, INDEX, "{}", INDEX ": weight_map is missing" },
	{ 3, INDEX, "{\"weight_map\": [1]}", INDEX ": weight_map is missing" },
	{ 3, INDEX, "{\"weight_map\": {\"a\": null}}", INDEX ": the file of tensor a is null" },
	{ 3, INDEX, "{\"weight_map\": {\"model.layers.0.mlp.a\": \"shard-1.safetensors\"}}",
	  SHARD " lacks tensor model.layers.0.mlp.a" },
	{ 3, INDEX, "{\"weight_map\": {\"a\": \"../" SHARD "\"}}", "not a file within the folder" },
	{ 3, INDEX, "{\"weight_map\": {\"a\": \"..\"}}", "not a file within the folder" },
	{ 3, INDEX, "{\"weight_map\": {\"a\": \"b/..\"}}", "not a file within the folder" },
	{ 3, INDEX, "{\"weight_map\": {\"a\": \"b//../../" SHARD "\"}}", "not a file within the folder" },
	{ 3, INDEX, "{\"weight_map\": {\"a\": \"/" SHARD "\"}}", "not a file within the folder" },
	{ 3, INDEX, "{\"weight_map\": {\"model.layers.0.mlp.gate.weight\": \"shard-0.safetensors\"}}",
	  INDEX ": tensor model.layers.0.mlp.experts.0.gate_proj.weight is missing" },
};

START_TEST(replaced_file_is_named)
{
	struct error err;

	save(FORM_QWEN3, replacements[_i].shards);
	if (replacements[_i].text)
		write_text(replacements[_i].path, replacements[_i].text);
	else
		ck_assert_int_eq(unlink(replacements[_i].path), 0);
	assert_fails(open_all(FOLDER, &err), replacements[_i].cause);
}
END_TEST

START_TEST(file_cut_at_any_point)
{
	struct error err;

	save(FORM_QWEN3, 1);
	for (off_t size = size_of(WEIGHTS) - 1; size > 0; size -= size > 100 ? 61 : 1) {
		ck_assert_int_eq(truncate(WEIGHTS, size), 0);
		assert_fails(open_all(FOLDER, &err), WEIGHTS " is cut short");
	}
}
END_TEST

START_TEST(config_cut_at_any_point)
{
	struct fixture fixture = fixture_make(FORM_QWEN3, SMALL, DTYPE_BF16);
	struct error err;

	fixture_configure(&fixture, "{'a': [true, null, -1.5e3, 'b\\n'], 'c': {'d': Infinity}, 'e': false, 'f': 0.5}");
	fixture_save(&fixture, 1);
	for (off_t size = size_of(CONFIG) - 1; size > 0; size--) {
		ck_assert_int_eq(truncate(CONFIG, size), 0);
		assert_fails(open_all(FOLDER, &err), CONFIG ": the JSON ends early");
	}
}
END_TEST

START_TEST(file_that_was_only_allocated)
{
	struct error err;

	save(FORM_QWEN3, 1);
	ck_assert_int_eq(truncate(WEIGHTS, 0), 0);
	ck_assert_int_eq(truncate(WEIGHTS, 4096), 0);
	assert_fails(open_all(FOLDER, &err), "the download may be unfinished");
}
END_TEST

static const struct {
	const char *path, *cause;
} other_names[] = {
	{ FOLDER "/pytorch_model-00001-of-00002.bin", "only pytorch_model-00001-of-00002.bin: PyTorch .bin files" },
	{ FOLDER "/model-00001-of-00002.safetensors", "the index of the shards was not downloaded" },
	{ FOLDER "/model-Q4_0.gguf", "is not a GGUF file" },
	{ FOLDER "/consolidated.safetensors", "only consolidated.safetensors" },
};

START_TEST(weights_under_another_name)
{
	struct error err;

	save(FORM_QWEN3, 1);
	ck_assert_int_eq(rename(WEIGHTS, other_names[_i].path), 0);
	assert_fails(open_all(FOLDER, &err), other_names[_i].cause);
}
END_TEST

START_TEST(wrong_folder)
{
	struct error err;

	save(FORM_QWEN3, 1);
	assert_fails(open_all("nowhere", &err), "cannot open the folder nowhere");
	assert_fails(open_all(WEIGHTS, &err), "name the folder that holds config.json");
	write_text("adapter_config.json", "{}");
	assert_fails(open_all(".", &err), "it holds an adapter");
	ck_assert_int_eq(mkdir("snapshots", 0700), 0);
	assert_fails(open_all(".", &err), "name one of the folders in its snapshots/");
}
END_TEST

START_TEST(fifo_does_not_hang)
{
	struct error err;

	save(FORM_QWEN3, 1);
	ck_assert_int_eq(unlink(WEIGHTS), 0);
	ck_assert_int_eq(mkfifo(WEIGHTS, 0600), 0);
	assert_fails(open_all(FOLDER, &err), WEIGHTS " is not a regular file");
}
END_TEST

START_TEST(tensor_in_two_shards)
{
	const struct tensor_out both[] = {
		{ "model.layers.0.mlp.a", DTYPE_F32, SHAPE(1), &(float){ 1 } },
		{ "b", DTYPE_F32, SHAPE(1), &(float){ 2 } },
	};
	struct error err;

	save(FORM_QWEN3, 2);
	assert_ok(safetensors_write(FOLDER "/shard-0.safetensors", both, 1, &err));
	assert_ok(safetensors_write(SHARD, both, 2, &err));
	write_text(INDEX, "{\"weight_map\": {\"a\": \"shard-0.safetensors\", \"b\": \"shard-1.safetensors\"}}");
	assert_fails(open_all(FOLDER, &err), "tensor model.layers.0.mlp.a is in both");
}
END_TEST

START_TEST(links_of_the_hugging_face_cache)
{
	struct fixture fixture = save(FORM_QWEN3, 3);
	struct error err;

	ck_assert_int_eq(rename(CONFIG, "blob1") | symlink("../blob1", CONFIG), 0);
	ck_assert_int_eq(rename(INDEX, "blob2") | symlink("../blob2", INDEX), 0);
	ck_assert_int_eq(rename(SHARD, "blob3") | symlink("../blob3", SHARD), 0);
	ck_assert_int_eq(symlink(FOLDER, "link"), 0);

	struct opened opened = open_layer("link/", 0);
	fixture_verify(&fixture, 0, &opened.layer->desc);
	close_layer(opened);

	ck_assert_int_eq(unlink("blob3"), 0);
	assert_fails(open_all(FOLDER, &err), SHARD " is a link to a file that is missing");
}
END_TEST

START_TEST(file_changes_while_open)
{
	save(_i ? FORM_GPT_OSS : FORM_QWEN3, 1);

	struct opened opened = open_layer(FOLDER, 0);
	const struct matrices *down = &opened.layer->desc.routed.down;
	const struct timespec long_ago[2] = { { .tv_sec = 1 }, { .tv_sec = 1 } };
	uint16_t row[13];
	struct error err;

	ck_assert_int_eq(utimensat(AT_FDCWD, WEIGHTS, long_ago, 0), 0);
	assert_fails(down->read(down, 7, 0, 1, row, &err), WEIGHTS " changed while it was being read");
	ck_assert_int_eq(truncate(WEIGHTS, 100), 0);
	assert_fails(down->read(down, 7, 0, 1, row, &err), WEIGHTS " was cut short while it was being read");
	close_layer(opened);
}
END_TEST

START_TEST(file_is_replaced_while_open)
{
	struct fixture fixture = save(FORM_QWEN3, 1);
	struct opened opened = open_layer(FOLDER, 0);

	write_text("new", "other weights");
	ck_assert_int_eq(rename("new", WEIGHTS), 0);
	fixture_verify(&fixture, 0, &opened.layer->desc);
	close_layer(opened);
}
END_TEST

TCase *damage_tests(void)
{
	TCase *tests = tcase_create("damage");

	tcase_add_loop_test(tests, replaced_file_is_named, 0, ARRAY_SIZE(replacements));
	tcase_add_test(tests, file_cut_at_any_point);
	tcase_add_test(tests, config_cut_at_any_point);
	tcase_add_test(tests, file_that_was_only_allocated);
	tcase_add_loop_test(tests, weights_under_another_name, 0, ARRAY_SIZE(other_names));
	tcase_add_test(tests, wrong_folder);
	tcase_add_test(tests, fifo_does_not_hang);
	tcase_add_test(tests, tensor_in_two_shards);
	tcase_add_test(tests, links_of_the_hugging_face_cache);
	tcase_add_loop_test(tests, file_changes_while_open, 0, 2);
	tcase_add_test(tests, file_is_replaced_while_open);
	return tests;
}
