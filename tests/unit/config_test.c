#include <unistd.h>

#include "common/util.h"
#include "daemon/config/config.h"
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
	ck_assert_str_eq(config_socket(&config), "/run/moed/moed.sock");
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
	ck_assert_str_eq(config_socket(&config), "/a");
	assert_ok(parse("--model m --socket /b"));
	ck_assert_str_eq(config_socket(&config), "/b");
}
END_TEST

START_TEST(an_adapter_belongs_to_the_model_before_it)
{
	assert_ok(parse("--adapter a=x --model m --adapter b=y --model n --adapter a=z"));
	ck_assert_uint_eq(config.sources.count, 5);
	ck_assert(source_list_has(&config.sources, "m", "a") && source_list_has(&config.sources, "m", "b"));
	ck_assert(source_list_has(&config.sources, "n", "a") && !source_list_has(&config.sources, "n", "b"));
	ck_assert_str_eq(config.sources.entries[4].source.folder, "z");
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
	ck_assert_str_eq(config.sources.entries[0].source.name, names[_i][1]);
	ck_assert_str_eq(config.sources.entries[0].source.folder, names[_i][2]);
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

START_TEST(layers_go_to_their_device_or_the_rest_or_the_default)
{
	assert_ok(parse("--model m --device cuda:2 --place 0-1,4=CPU,6=cuda:1,7=auto"));
	for (uint32_t layer = 0; layer < 9; layer++) {
		const struct device_choice got = config_device_of(&config, layer);
		const char want = "cc22c21a2"[layer];

		ck_assert_int_eq(got.kind, want == 'c' ? DEVICE_CPU : want == 'a' ? DEVICE_AUTO : DEVICE_CUDA);
		ck_assert(got.kind != DEVICE_CUDA || got.ordinal == (uint32_t)want - '0');
	}
	assert_ok(parse("--model m --place rest=cpu,3=cuda"));
	ck_assert(config_device_of(&config, 2).kind == DEVICE_CPU && config_device_of(&config, 3).kind == DEVICE_CUDA);
}
END_TEST

static const struct {
	const char *flags;
	struct memory_share share;
} shares[] = {
	{ "--model m --gpu-memory 1.5G", { 3 << 29 } },
	{ "--model m --gpu-memory 512mib", { 512 << 20 } },
	{ "--model m --gpu-memory 20GB", { 20000000000 } },
	{ "--model m --gpu-memory 100%", { 0, 100 } },
};

START_TEST(gpu_memory_is_a_size_or_a_share)
{
	assert_ok(parse(shares[_i].flags));
	ck_assert_mem_eq(&config.gpu_memory, &shares[_i].share, sizeof(struct memory_share));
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
	{ "--config /dev/null --adapter a=x", "the adapter a has no model" },
	{ "--activations fast", "expected auto, exact, quantized or bf16" },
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
	{ "--place 0-5", "such as 0-5,9=cuda:0,rest=cpu" },
	{ "--place 0=cpu,1", "such as 0-5,9=cuda:0,rest=cpu" },
	{ "--place 0=gpu", "such as 0-5,9=cuda:0,rest=cpu" },
	{ "--place 0=cpu,", "such as 0-5,9=cuda:0,rest=cpu" },
	{ "--place 0,rest=cpu", "such as 0-5,9=cuda:0,rest=cpu" },
	{ "--place rest=cpu,rest=cuda", "such as 0-5,9=cuda:0,rest=cpu" },
	{ "--place 0=cpux", "such as 0-5,9=cuda:0,rest=cpu" },
	{ "--place 0-5=cpu,9,5-7=cuda", "layer 5 is placed twice" },
	{ "--gpu-memory 20", "such as 20G" },
	{ "--gpu-memory 0.9", "such as 20G" },
	{ "--gpu-memory 101%", "such as 20G" },
	{ "--gpu-memory -1G", "such as 20G" },
	{ "--gpu-memory 0M", "such as 20G" },
	{ "--gpu-memory nanG", "such as 20G" },
	{ "--gpu-memory G", "such as 20G" },
	{ "--model m --tensor-ranks 2", "--tensor-ranks needs --parallel" },
	{ "--model m --placement p", "--placement needs --parallel" },
	{ "--model m --parallel expert --place 0=cpu", "--place does not go with --parallel" },
	{ "--model m --parallel tensor --gpu-memory 9%", "--gpu-memory does not go with --parallel" },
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

/* Reads a file of that text, and then the flags. */
static int parse_file(const char *text, size_t size, const char *flags)
{
	char path[] = "/tmp/moed-config-XXXXXX", line[256];
	int fd = mkstemp(path);

	ck_assert_int_eq(write(fd, text, size), (ssize_t)size);
	close(fd);
	snprintf(line, sizeof line, "%s--config %s", flags, path);

	int r = parse(line);
	unlink(path);
	ck_assert(r == 0 || strstr(err.message, path));
	return r;
}

static const char *const spellings[] = {
	"model = /a b/m\nthreads = 3\nno-batching = yes\ndevice = cuda:1\n",
	"\xef\xbb\xbfmodel=/a b/m\r\nthreads=3\r\nno-batching=on\r\ndevice=cuda:1",
	"\xef\xbb\xbf# old Macs\rmodel=/a b/m\rthreads=3\rno-batching=1\rdevice=cuda:1\r",
	"[Moed]\nModel = \"/a b/m\"  \n THREADS\t=\t'3' \n\tNo_Batching = True\n  Device = CUDA:1\t\n",
	"\xc2\xa0model\xc2\xa0=\xc2\xa0/a b/m\nthreads = 3\xc2\xa0\nno-batching = yes\ndevice = cuda:1\n",
	"; a comment\n\nmodel = /a b/m # one\nthreads: 3 ; two\n--no-batching = \"yes\" # three\ndevice = cuda:1\n",
};

START_TEST(a_file_may_be_saved_in_many_ways)
{
	assert_ok(parse_file(spellings[_i], strlen(spellings[_i]), ""));
	ck_assert_uint_eq(config.sources.count, 1);
	ck_assert_str_eq(config.sources.entries[0].source.folder, "/a b/m");
	ck_assert(config.threads == 3 && config.no_batching && config.device.ordinal == 1);
}
END_TEST

static const char *const values_in_files[][2] = {
	{ "model = /a#b;c", "/a#b;c" },
	{ "model = \"/a #b ;c\"", "/a #b ;c" },
	{ "model = q=/a:b", "/a:b" },
	{ "model = beside", "/tmp/beside" },
	{ "model = a/b/c", "/tmp/a/b/c" },
	{ "model = some-org/some-model", "some-org/some-model" },
	{ "model = some-org/some-model@refs/pr/1", "some-org/some-model@refs/pr/1" },
};

START_TEST(a_folder_is_read_whole_and_from_the_files_own)
{
	assert_ok(parse_file(values_in_files[_i][0], strlen(values_in_files[_i][0]), ""));
	ck_assert_str_eq(config.sources.entries[0].source.folder, values_in_files[_i][1]);
}
END_TEST

START_TEST(a_line_may_hold_the_longest_path)
{
	static char text[3 * PATH_MAX] = "model = m=/";

	memset(text + strlen(text), 'x', sizeof text - strlen(text));
	assert_ok(parse_file(text, PATH_MAX, ""));
	ck_assert_uint_eq(strlen(config.sources.entries[0].source.folder), PATH_MAX - strlen("model = m="));
	assert_fails(parse_file(text, sizeof text, ""), -E2BIG, ":1: the line has over");
}
END_TEST

START_TEST(flags_win_over_the_file_and_add_to_its_models)
{
	static const char text[] = "model = /a\nlayers = 1-2,5\nthreads = 3\nno-batching = no\nsocket = s\nplace = 1 , "
				   "3 = cpu, rest = cuda:1\n";

	assert_ok(parse_file(text, strlen(text), "--layers 7 --model /b --no-batching "));
	ck_assert(config.loading.layers.count == 1 && config.loading.layers.items[0].first == 7);
	ck_assert(config.threads == 3 && config.no_batching && config.sources.count == 2);
	ck_assert_str_eq(config.socket, "/tmp/s");
	ck_assert(config_device_of(&config, 1).kind == DEVICE_CPU && config_device_of(&config, 2).ordinal == 1);
}
END_TEST

static const char *const mistakes_in_files[][2] = {
	{ "\n# a\nthredas = 2\n", ":3: unknown key 'thredas'" },
	{ "\r\n\r\nthreads = two\r\n", ":3: threads = two: expected a whole number" },
	{ "threads = 2\nThreads = 3\n", ":2: 'Threads' is already set on line 1" },
	{ "threads 2\nnonsense = 3\n", ":1: expected KEY = VALUE" },
	{ "threads = 2\n[moed\n", ":2: expected KEY = VALUE" },
	{ "threads =\n", ":1: threads = : the value is missing" },
	{ "model = \"/a\n", "the quote is not closed" },
	{ "model = \"/a\" b\n", "text follows the closing quote" },
	{ "no-batching = maybe\n", "expected yes or no" },
	{ "cpu-kernels = mmx\n", ":1: cpu-kernels = mmx: expected avx512-bf16, avx512-vnni, avx512, avx-vnni, avx2, "
				 "neon-i8mm, neon or portable" },
	{ "log-level = loud\n", "expected error, warning, info or debug" },
	{ "[qwen]\nmodel = /a\n", ":2: 'model' is under [qwen]" },
	{ "config = other\n", "only for the command line" },
	{ "model = /a/m\nmodel = /b/m\n", ":2: model = /b/m: two models are called 'm'" },
};

START_TEST(a_mistake_is_named_with_its_line)
{
	ck_assert_int_lt(parse_file(mistakes_in_files[_i][0], strlen(mistakes_in_files[_i][0]), ""), 0);
	ck_assert_msg(strstr(err.message, mistakes_in_files[_i][1]), "%s", err.message);
}
END_TEST

START_TEST(a_file_that_is_no_text_is_refused)
{
	assert_fails(parse_file("\xff\xfem\0o\0", 6, ""), -EILSEQ, "save it as UTF-8");
	assert_fails(parse("--config /"), -EISDIR, "cannot read it");
	assert_fails(parse("--config /no/such.conf"), -ENOENT, "/no/such.conf");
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
	tcase_add_test(tests, layers_go_to_their_device_or_the_rest_or_the_default);
	tcase_add_loop_test(tests, gpu_memory_is_a_size_or_a_share, 0, ARRAY_SIZE(shares));
	tcase_add_loop_test(tests, mistakes_are_named, 0, ARRAY_SIZE(mistakes));
	tcase_add_loop_test(tests, a_file_may_be_saved_in_many_ways, 0, ARRAY_SIZE(spellings));
	tcase_add_loop_test(tests, a_folder_is_read_whole_and_from_the_files_own, 0, ARRAY_SIZE(values_in_files));
	tcase_add_test(tests, a_line_may_hold_the_longest_path);
	tcase_add_test(tests, flags_win_over_the_file_and_add_to_its_models);
	tcase_add_loop_test(tests, a_mistake_is_named_with_its_line, 0, ARRAY_SIZE(mistakes_in_files));
	tcase_add_test(tests, a_file_that_is_no_text_is_refused);
	suite_add_tcase(suite, tests);
	return run_suite(suite);
}
