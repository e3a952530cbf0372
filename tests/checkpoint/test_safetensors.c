/* Single files, written and read. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "checkpoint/safetensors.h"
#include "common/util.h"
#include "tests/checkpoint/scratch.h"
#include "tests/checkpoint/suites.h"

#define PATH "t.safetensors"
#define DATA_BYTES 16

START_TEST(round_trip)
{
	static int32_t many[200001]; /* several pieces */
	const int64_t ids[] = { -1, INT64_C(1) << 40 };
	const struct tensor_out tensors[] = {
		{ "many", DTYPE_I32, SHAPE(3, 66667), many },
		{ "a \"quoted\" name", DTYPE_I64, SHAPE(1, 2), ids },
		{ "empty", DTYPE_F16, SHAPE(0, 5), NULL },
		{ "scalar", DTYPE_BF16, { 0 }, &(uint16_t){ 0x4040 } },
	};
	struct safetensors *file;
	struct error err;

	for (size_t i = 0; i < ARRAY_SIZE(many); i++)
		many[i] = (int32_t)i;
	assert_ok(safetensors_write(PATH, tensors, ARRAY_SIZE(tensors), &err));
	assert_ok(safetensors_open(PATH, &file, &err));
	ck_assert_uint_eq(file->count, ARRAY_SIZE(tensors));
	for (size_t i = 0; i < ARRAY_SIZE(tensors); i++) {
		const struct tensor *tensor = safetensors_find(file, tensors[i].name);
		void *data;

		ck_assert_ptr_nonnull(tensor);
		ck_assert_int_eq(tensor->dtype, tensors[i].dtype);
		ck_assert(shape_equal(&tensor->shape, &tensors[i].shape));
		assert_ok(tensor_load(tensor, &data, &err));
		ck_assert(!tensors[i].data || memcmp(data, tensors[i].data, tensor->size) == 0);
		free(data);
	}
	ck_assert_ptr_null(safetensors_find(file, "man"));
	ck_assert_uint_eq(safetensors_find(file, "many")->offset % 8, 0);
	safetensors_close(file);
}
END_TEST

/* In the header, ' stands for ". */
static void write_with_header(const char *header)
{
	char bytes[256] = { 0 };
	uint64_t size = strlen(header);

	memcpy(bytes, &size, sizeof size);
	for (size_t i = 0; i < size; i++)
		bytes[sizeof size + i] = header[i] == '\'' ? '"' : header[i];
	write_bytes(PATH, bytes, sizeof size + size + DATA_BYTES);
}

#define ENTRY(name, shape, offsets) "'" name "': {'dtype': 'F32', 'shape': " shape ", 'data_offsets': " offsets "}"

static const struct {
	const char *header, *cause;
} bad_headers[] = {
	{ "[]", PATH ": expected one JSON object" },
	{ "{'a': nonsense}", PATH ": invalid JSON" },
	{ "{'a' 1}", PATH ": invalid JSON on line 1: expected a colon" },
	{ "{'__metadata__': {} 'a': 1}", PATH ": invalid JSON on line 1: expected a comma" },
	{ "{'__metadata__': {},}", PATH ": invalid JSON on line 1: expected a quoted name" },
	{ "{'__metadata__': {}", PATH ": the JSON ends early" },
	{ "{} {}", PATH ": invalid JSON on line 1: text follows the object" },
	{ "{'a': 1}", PATH ": tensor a: it has no dtype" },
	{ "{'a': null}", PATH ": tensor a: it has no dtype" },
	{ "{" ENTRY("a", "4", "[0, 16]") "}", "tensor a: its shape is not" },
	{ "{" ENTRY("a", "[-2, -2]", "[0, 16]") "}", "tensor a: its shape is not" },
	{ "{" ENTRY("a", "[4.0]", "[0, 16]") "}", "tensor a: its shape is not" },
	{ "{" ENTRY("a", "[1, 1, 1, 1, 1, 1, 1, 1, 4]", "[0, 16]") "}", "tensor a: its shape is not" },
	{ "{" ENTRY("a", "[4]", "[16, 0]") "}", "tensor a: its data_offsets are not a range" },
	{ "{" ENTRY("a", "[4]", "[-16, 0]") "}", "tensor a: its data_offsets are not a range" },
	{ "{" ENTRY("a", "[4]", "[16]") "}", "tensor a: its data_offsets are not a range" },
	{ "{" ENTRY("a", "[3]", "[0, 16]") "}", "span 16 bytes, which is not F32 [3]" },
	{ "{" ENTRY("a", "[4611686018427387908]", "[0, 16]") "}", "span 16 bytes, which is not" },
	{ "{" ENTRY("a", "[4]", "[1, 17]") "}", PATH " is cut short, or its offsets are wrong" },
	{ "{" ENTRY("a", "[1]", "[9223372036854775803, 9223372036854775807]") "}", "its offsets are wrong" },
	{ "{" ENTRY("a", "[3]", "[0, 12]") ", " ENTRY("b", "[2]", "[8, 16]") "}", "tensors a and b overlap" },
	{ "{" ENTRY("a", "[2]", "[0, 8]") ", " ENTRY("a", "[2]", "[8, 16]") "}", "tensor a is listed twice" },
};

START_TEST(bad_header)
{
	struct safetensors *file;
	struct error err;

	write_with_header(bad_headers[_i].header);
	assert_fails(safetensors_open(PATH, &file, &err), bad_headers[_i].cause);
}
END_TEST

START_TEST(unknown_type_keeps_its_name)
{
	struct safetensors *file;
	struct error err;

	write_with_header("{'a': {'dtype': 'F8_E5M2', 'shape': [16], 'data_offsets': [0, 16]}}");
	assert_ok(safetensors_open(PATH, &file, &err));
	ck_assert_int_eq(file->tensors[0].dtype, DTYPE_NONE);
	ck_assert_str_eq(file->tensors[0].type, "F8_E5M2");
	safetensors_close(file);
}
END_TEST

START_TEST(offset_past_32_bits)
{
	struct safetensors *file;
	struct error err;
	void *value;

	write_with_header("{" ENTRY("a", "[1]", "[4294967296, 4294967300]") "}");
	FILE *out = fopen(PATH, "r+e");
	ck_assert_ptr_nonnull(out);
	ck_assert_int_eq(fseeko(out, (INT64_C(1) << 32) - DATA_BYTES, SEEK_END), 0);
	ck_assert_uint_eq(fwrite(&(float){ 5 }, sizeof(float), 1, out), 1);
	ck_assert_int_eq(fclose(out), 0);

	assert_ok(safetensors_open(PATH, &file, &err));
	assert_ok(tensor_load(&file->tensors[0], &value, &err));
	ck_assert_float_eq(*(float *)value, 5);
	free(value);
	safetensors_close(file);
}
END_TEST

static void fill_with_zeros(const struct tensor_out *tensor, uint64_t first, size_t n, void *out)
{
	(void)first;
	memset(out, 0, n * dtype_size(tensor->dtype));
}

START_TEST(failed_write_leaves_no_file)
{
	const struct tensor_out large = { "a", DTYPE_F32, SHAPE(1 << 20) };
	const struct tensor_out huge = { "a", DTYPE_F32, SHAPE(UINT64_C(1) << 58) };
	struct error err;

	ck_assert(signal(SIGXFSZ, SIG_IGN) != SIG_ERR);
	ck_assert_int_eq(setrlimit(RLIMIT_FSIZE, &(struct rlimit){ 1 << 20, 1 << 20 }), 0);
	assert_fails(safetensors_write_streamed(PATH, &large, 1, fill_with_zeros, &err), "cannot write " PATH);
	ck_assert_int_ne(access(PATH, F_OK), 0);
	assert_fails(safetensors_write_streamed(PATH, &huge, 1, fill_with_zeros, &err), "GB free");
	ck_assert_int_ne(access(PATH, F_OK), 0);
	assert_fails(safetensors_write("no/" PATH, NULL, 0, &err), "cannot write no/" PATH);
}
END_TEST

TCase *safetensors_tests(void)
{
	TCase *tests = tcase_create("safetensors");

	tcase_add_test(tests, round_trip);
	tcase_add_loop_test(tests, bad_header, 0, ARRAY_SIZE(bad_headers));
	tcase_add_test(tests, unknown_type_keeps_its_name);
	tcase_add_test(tests, offset_past_32_bits);
	tcase_add_test(tests, failed_write_leaves_no_file);
	return tests;
}
