#include "common/util.h"
#include "daemon/config/config.h"
#include "proto/paths.h"
#include "tests/support/suite.h"

static struct config config;
static struct error err;

static int parse(const char *line)
{
	static char words[256];
	static char *argv[32] = { "moed" };
	char *rest = words;
	int argc = 1;

	snprintf(words, sizeof words, "%s", line);
	while (rest && *rest)
		argv[argc++] = strsep(&rest, " ");
	config_free(&config);
	return config_read(&config, argc, argv, &err);
}

START_TEST(defaults)
{
	unsetenv("MOED_SOCKET");
	assert_ok(parse("--model m"));
	ck_assert_str_eq(client_socket_path(config.socket), "/run/moed/moed.sock");
	ck_assert_int_eq(config.device.kind, DEVICE_AUTO);
	ck_assert_uint_eq(config.max_batch_tokens, 4096);
	ck_assert(!config.no_batching && config.loading.layers.count == 0 && !*config.metrics.port);
}
END_TEST

START_TEST(values)
{
	assert_ok(parse("--model=m --layers 0-3,7 --device cuda:2 --threads 3 --no-batching --socket s"));
	ck_assert(config.device.kind == DEVICE_CUDA && config.device.ordinal == 2 && config.threads == 3 &&
		  config.no_batching);
	ck_assert_uint_eq(config.loading.layers.count, 2);
	ck_assert(config.loading.layers.items[0].first == 0 && config.loading.layers.items[0].last == 3);
	ck_assert(config.loading.layers.items[1].first == 7 && config.loading.layers.items[1].last == 7);
}
END_TEST

START_TEST(the_environment_names_the_socket_unless_a_flag_does)
{
	setenv("MOED_SOCKET", "/a", 1);
	assert_ok(parse("--model m"));
	ck_assert_str_eq(client_socket_path(config.socket), "/a");
	assert_ok(parse("--model m --socket /b"));
	ck_assert_str_eq(client_socket_path(config.socket), "/b");
}
END_TEST

START_TEST(an_adapter_belongs_to_the_model_before_it)
{
	assert_ok(parse("--adapter a=x --model m --adapter b=y --model n --adapter a=z"));
	ck_assert_uint_eq(config.roster.count, 5);
	ck_assert(roster_has(&config.roster, "m", "a") && roster_has(&config.roster, "m", "b"));
	ck_assert(roster_has(&config.roster, "n", "a") && !roster_has(&config.roster, "n", "b"));
	ck_assert_str_eq(config.roster.entries[4].source.folder, "z");
}
END_TEST

static const char *const names[][3] = {
	{ "--model a/qwen", "qwen", "a/qwen" },
	{ "--model /a/qwen//", "qwen", "/a/qwen//" },
	{ "--model org/m=/a/b=c", "org/m", "/a/b=c" },
	{ "--model ./lr=3", "lr=3", "./lr=3" },
	{ "--model /usr/bin/..", "usr", "/usr/bin/.." },
	{ "--model é€😀\t\x7f\xc2\x85=m", "é€😀????", "m" },
	{ "--model \xc0\xaf|\xed\xa0\x80|\xf4\x90\x80\x80|\xe2\x82=m", "??|???|????|??", "m" },
};

START_TEST(model_names)
{
	assert_ok(parse(names[_i][0]));
	ck_assert_str_eq(config.roster.entries[0].source.name, names[_i][1]);
	ck_assert_str_eq(config.roster.entries[0].source.folder, names[_i][2]);
}
END_TEST

static const char *const endpoints[][3] = {
	{ "--model m --metrics 9466", "127.0.0.1", "9466" },
	{ "--model m --metrics 0.0.0.0:80", "0.0.0.0", "80" },
	{ "--model m --metrics [::1]:0", "::1", "0" },
};

START_TEST(metrics_are_on_loopback_unless_a_host_is_named)
{
	assert_ok(parse(endpoints[_i][0]));
	ck_assert_str_eq(config.metrics.host, endpoints[_i][1]);
	ck_assert_str_eq(config.metrics.port, endpoints[_i][2]);
}
END_TEST

static const char *const mistakes[][2] = {
	{ "", "--model DIR" },
	{ "folder", "unexpected argument 'folder'" },
	{ "--model", "--model needs a value" },
	{ "--model m --fast", "unknown option --fast" },
	{ "--model m --no", "unknown option --no" },
	{ "--model m=", "folder is missing" },
	{ "--model a/m --model b/m", "two models are called 'm'" },
	{ "--model m --adapter a=x --adapter a=y", "two adapters of one model are called 'a'" },
	{ "--activations fast", "expected exact or quantized" },
	{ "--load-balance-alpha -1", "at least 0" },
	{ "--load-balance-alpha nan", "at least 0" },
	{ "--metrics 65536", "expected a port" },
	{ "--metrics :9466", "expected a port" },
	{ "--metrics ::1", "expected a port" },
	{ "--metrics localhost", "expected a port" },
	{ "--recent-ms 0", "from 100 to" },
	{ "--device gpu", "--device gpu: expected auto" },
	{ "--device cuda:", "expected auto" },
	{ "--device cuda:-1", "expected auto" },
	{ "--layers 3-1", "ascending" },
	{ "--layers 1,", "such as 0-3,7" },
	{ "--layers 1;2", "such as 0-3,7" },
	{ "--threads -1", "from 0 to 1024" },
	{ "--max-batch-tokens 0", "from 1 to" },
	{ "--max-batch-tokens 4k", "whole number" },
	{ "--max-batch-tokens 4294967297", "from 1 to" },
};

START_TEST(mistakes_are_named)
{
	ck_assert_int_lt(parse(mistakes[_i][0]), 0);
	ck_assert_msg(strstr(err.message, mistakes[_i][1]), "%s", err.message);
}
END_TEST

int main(void)
{
	Suite *suite = suite_create("config");
	TCase *tests = tcase_create("arguments");

	tcase_add_test(tests, defaults);
	tcase_add_test(tests, values);
	tcase_add_test(tests, the_environment_names_the_socket_unless_a_flag_does);
	tcase_add_test(tests, an_adapter_belongs_to_the_model_before_it);
	tcase_add_loop_test(tests, model_names, 0, ARRAY_SIZE(names));
	tcase_add_loop_test(tests, metrics_are_on_loopback_unless_a_host_is_named, 0, ARRAY_SIZE(endpoints));
	tcase_add_loop_test(tests, mistakes_are_named, 0, ARRAY_SIZE(mistakes));
	suite_add_tcase(suite, tests);
	return run_suite(suite);
}
