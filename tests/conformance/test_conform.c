/* A checker that cannot fail proves nothing: conform must notice one altered value in a case. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "checkpoint/safetensors.h"
#include "common/util.h"
#include "tests/checkpoint/scratch.h"
#include "tests/support/runner.h"

#define CASE CONFORMANCE_DIR "/cases/olmoe"
#define EXPECTED "expected.safetensors"
#define MAX_TENSORS 16

/* Added to the first element. */
static const struct {
	const char *tensor;
	float change;
	const char *verdict;
} alterations[] = {
	{ "layers.1.output", 0, "1 passed, 0 failed" },
	{ "layers.1.output", 0.05f, "layer 1: output has a relative error" },
	{ "layers.0.output", NAN, "layer 0: output has a relative error" },
	{ "layers.0.expert_weights", 0.001f, "layer 0: expert_weights has a relative error" },
	{ "layers.1.expert_ids", 1, "layer 1: other experts were chosen" },
};

static void copy_case(const char *altered, float change)
{
	struct tensor_out copies[MAX_TENSORS] = { 0 };
	struct safetensors *file;
	struct error err;

	assert_ok(safetensors_open(CASE "/" EXPECTED, &file, &err));
	ck_assert_uint_le(file->count, MAX_TENSORS);
	for (size_t i = 0; i < file->count; i++) {
		const struct tensor *tensor = &file->tensors[i];
		void *data;

		assert_ok(tensor_load(tensor, &data, &err));
		if (strcmp(tensor->name, altered) == 0 && tensor->dtype == DTYPE_I32)
			*(int32_t *)data += (int32_t)change;
		else if (strcmp(tensor->name, altered) == 0)
			*(float *)data += change;
		copies[i] = (struct tensor_out){ tensor->name, tensor->dtype, tensor->shape, data };
	}
	assert_ok(safetensors_write(EXPECTED, copies, file->count, &err));
	ck_assert_int_eq(symlink(CASE "/model", "model"), 0);
	for (size_t i = 0; i < MAX_TENSORS; i++)
		free((void *)copies[i].data);
	safetensors_close(file);
}

START_TEST(verdict)
{
	char output[1024] = "";

	copy_case(alterations[_i].tensor, alterations[_i].change);

	FILE *conform = popen("\"$CONFORM\" .", "re");
	ck_assert_ptr_nonnull(conform);
	ck_assert_uint_gt(fread(output, 1, sizeof output - 1, conform), 0);
	int status = pclose(conform);
	ck_assert_msg(strstr(output, alterations[_i].verdict), "%s", output);
	ck_assert(WIFEXITED(status));
	ck_assert_int_eq(WEXITSTATUS(status), alterations[_i].change != 0);
}
END_TEST

int main(void)
{
	Suite *suite = suite_create("conform");
	TCase *tests = tcase_create("alterations");

	tcase_set_timeout(tests, 60);
	tcase_add_unchecked_fixture(tests, scratch_create, scratch_remove);
	tcase_add_checked_fixture(tests, scratch_enter, NULL);
	tcase_add_loop_test(tests, verdict, 0, ARRAY_SIZE(alterations));
	suite_add_tcase(suite, tests);
	return run_suite(suite);
}
