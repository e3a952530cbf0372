#include "common/util.h"
#include "tests/checkpoint/fixture.h"
#include "tests/checkpoint/suites.h"

#define CASE(name) CONFORMANCE_DIR "/cases/" name "/model"
#define WIDE ((struct sizes){ .hidden = 64, .width = 32, .experts = 128, .layers = 1 })

static uint64_t fingerprint_of(const char *folder, uint32_t number)
{
	struct opened opened = open_layer(folder, number);
	uint64_t fingerprint = opened.layer->fingerprint;

	close_layer(opened);
	return fingerprint;
}

static uint64_t save_and_fingerprint(struct fixture fixture, uint32_t shards)
{
	scratch_enter();
	fixture_save(&fixture, shards);
	return fingerprint_of(FOLDER, 0);
}

/* These values come from the Python in docs/internals/protocol.md. Clients depend on them. */
START_TEST(follows_the_documented_definition)
{
	ck_assert_uint_eq(fingerprint_of(CASE("mixtral_sharded"), 1), UINT64_C(0xb988f04ac7a9e865));
	ck_assert_uint_eq(fingerprint_of(CASE("gpt_oss"), 0), UINT64_C(0xab7ca7624652c0f5));
	ck_assert_uint_eq(fingerprint_of(CASE("deepseek_v3"), 2), UINT64_C(0x473c66c654f32c7d));
}
END_TEST

START_TEST(ignores_sharding_and_other_tensors)
{
	struct fixture more = fixture_make(FORM_GLM4, SMALL, DTYPE_BF16);

	fixture_put(&more, "lm_head.weight", DTYPE_F32, SHAPE(5, 19));
	ck_assert_uint_eq(save_and_fingerprint(fixture_make(FORM_GLM4, SMALL, DTYPE_BF16), 1),
			  save_and_fingerprint(more, 4));
}
END_TEST

/* A fine-tune may touch only the router, only the shared expert, or one matrix of every expert. */
static const char *const retrained[] = {
	"mlp.gate.weight", "e_score_correction_bias", "shared_experts.up_proj", "1.gate_proj", "2.up_proj",
	"3.down_proj",
};

START_TEST(sees_a_partial_fine_tune)
{
	struct fixture tuned = fixture_make(FORM_GLM4, WIDE, DTYPE_BF16);

	for (size_t i = 0; i < tuned.count; i++)
		if (strstr(tuned.tensors[i].name, retrained[_i]))
			for (size_t j = 0; j < shape_elements(&tuned.tensors[i].shape); j++)
				((uint16_t *)tuned.tensors[i].data)[j] ^= 1;
	ck_assert_uint_ne(save_and_fingerprint(fixture_make(FORM_GLM4, WIDE, DTYPE_BF16), 1),
			  save_and_fingerprint(tuned, 1));
}
END_TEST

START_TEST(reads_four_kibibytes)
{
	struct fixture fixture = fixture_make(FORM_QWEN3, WIDE, DTYPE_BF16);
	const uint64_t counting = 256; /* what bytes_read() itself may read */
	struct opened opened;
	struct error err;

	fixture_save(&fixture, 1);
	assert_ok(checkpoint_open(FOLDER, &opened.checkpoint, &err));

	uint64_t before = bytes_read();
	assert_ok(checkpoint_layer_open_as(opened.checkpoint, 0, LAYER_EXACT, &opened.layer, &err));
	ck_assert_uint_le(bytes_read() - before, 4096 + counting);
	close_layer(opened);
}
END_TEST

TCase *fingerprint_tests(void)
{
	TCase *tests = tcase_create("fingerprint");

	tcase_add_test(tests, follows_the_documented_definition);
	tcase_add_test(tests, ignores_sharding_and_other_tensors);
	tcase_add_loop_test(tests, sees_a_partial_fine_tune, 0, ARRAY_SIZE(retrained));
	tcase_add_test(tests, reads_four_kibibytes);
	return tests;
}
