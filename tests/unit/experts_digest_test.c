#include "common/experts_digest.h"
#include "common/util.h"
#include "tests/support/suite.h"

enum {
	COLUMNS = 256,
	ROWS = 64,
	EXPERTS = 6,
	EXPERT_SIZE = COLUMNS * ROWS
};

static uint8_t bytes[EXPERTS * EXPERT_SIZE];
static size_t bytes_read;
static struct error err;

static int read_bytes(const void *source, uint64_t offset, size_t size, void *out, struct error *ignored)
{
	ck_assert_uint_le(offset + size, sizeof bytes);
	memcpy(out, bytes + offset, size);
	bytes_read += size;
	return 0;
}

static const struct experts_tensor weight = {
	{ 3, EXPERTS_GATE_UP, EXPERTS_WEIGHT }, 24, { COLUMNS, ROWS, EXPERTS }, sizeof bytes, read_bytes,
};
static const struct experts_tensor bias = {
	{ 3, EXPERTS_GATE_UP, EXPERTS_BIAS }, 0, { ROWS, EXPERTS, 1 }, sizeof(float) * ROWS *EXPERTS, read_bytes,
};

static void fill(void)
{
	for (size_t i = 0; i < sizeof bytes; i++)
		bytes[i] = (uint8_t)(i * i / 7);
}

static uint64_t add(uint64_t digest, struct experts_tensor tensor)
{
	assert_ok(experts_digest_add(&digest, &tensor, &err));
	return digest;
}

START_TEST(only_names_of_routed_experts_are_parsed)
{
	static const char *const others[] = {
		"",
		"blk.",
		"blk..ffn_up_exps.weight",
		"blk.-1.ffn_up_exps.weight",
		"blk.4294967297.ffn_up_exps.weight",
		"blk.1.ffn_up_shexp.weight",
		"blk.1.ffn_norm_exps.weight",
		"blk.1.ffn_up_exps.weight.lora_a",
		"MOED#blk.1.ffn_up_exps.weight",
	};
	struct experts_name name;

	ck_assert(experts_name_parse("blk.61.ffn_gate_up_exps.bias", &name));
	ck_assert(name.layer == 61 && name.matrix == EXPERTS_GATE_UP && name.part == EXPERTS_BIAS);
	for (size_t i = 0; i < ARRAY_SIZE(others); i++)
		ck_assert_msg(!experts_name_parse(others[i], &name), "%s", others[i]);
}
END_TEST

/* A daemon and a back end of different releases must agree. */
START_TEST(the_digest_keeps_its_value_in_either_order)
{
	ck_assert_uint_eq(add(add(0, weight), bias), UINT64_C(0xf1ae2d68033bd429));
	ck_assert_uint_eq(add(add(0, bias), weight), add(add(0, weight), bias));
}
END_TEST

START_TEST(it_covers_the_role_type_and_shape)
{
	struct experts_tensor changed[] = { weight, weight, weight };

	changed[0].name.matrix = EXPERTS_DOWN;
	changed[1].type++;
	changed[2].dims[0] = ROWS;
	changed[2].dims[1] = COLUMNS;
	for (size_t i = 0; i < ARRAY_SIZE(changed); i++)
		ck_assert_uint_ne(add(0, changed[i]), add(0, weight));
}
END_TEST

START_TEST(it_reads_a_little_of_each_quarter_of_each_expert)
{
	const uint64_t original = add(0, weight);

	ck_assert_uint_eq(bytes_read, EXPERTS * 1024);
	for (size_t start = 0; start < sizeof bytes; start += EXPERT_SIZE / 4) {
		fill();
		memset(bytes + start, 0, EXPERT_SIZE / 4);
		ck_assert_uint_ne(add(0, weight), original);
	}
}
END_TEST

int main(void)
{
	Suite *suite = suite_create("experts_digest");
	TCase *tests = tcase_create("digest");

	tcase_add_checked_fixture(tests, fill, NULL);
	tcase_add_test(tests, only_names_of_routed_experts_are_parsed);
	tcase_add_test(tests, the_digest_keeps_its_value_in_either_order);
	tcase_add_test(tests, it_covers_the_role_type_and_shape);
	tcase_add_test(tests, it_reads_a_little_of_each_quarter_of_each_expert);
	suite_add_tcase(suite, tests);
	return run_suite(suite);
}
