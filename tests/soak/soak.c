/* soak [--confined] cpu|cuda SECONDS [SEED]: 64 client processes that are killed, stopped and misbehave at random,
 * while an operator loads and unloads. Every healthy request must be answered once with the right bits, and the daemon
 * must end as it began. $MOED and $MOECTL name the programs.
 *
 * With --confined all of it runs as an unprivileged user with few descriptors, and nobody reads the daemon's log. */
#include "tests/soak/soak.h"

#include <dirent.h>
#include <json-c/json.h>
#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/util.h"
#include "tests/support/synth.h"

#define N_CLIENTS 64
#define N_PROCESSES (N_CLIENTS + 1)
#define BLOW_INTERVAL_US 20000
#define WARM_UP_SHARE 10

/* The allocator keeps some of what is freed. AddressSanitizer's keeps far more, but reports any leak at the exit. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define SLACK_KIB (LONG_MAX / 2)
#else
#define SLACK_KIB 2048
#endif

struct soak *soak;

static char folder[] = "/tmp/moed-soak-XXXXXX";
static struct process {
	pid_t pid;
	uint64_t stopped_until_ns;
} processes[N_PROCESSES];
static unsigned long kills, stops;

void fail(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	fputs("soak: ", stderr);
	vfprintf(stderr, format, args);
	fputc('\n', stderr);
	va_end(args);
	_exit(EXIT_FAILURE);
}

/* ---- Preparing ---- */

static void synthesize(char path[64], const char *name, unsigned seed, const char *flag, const char *value)
{
	struct error err;
	char number[16];

	snprintf(path, 64, "%s/%s%u", folder, name, seed);
	snprintf(number, sizeof number, "%u", seed);
	must(test_synth(
		(const char *[]){ "--shape", "tiny", "--layers", "2", "--seed", number, flag, value, path, NULL },
		&err));
}

static void record_outputs(unsigned model, unsigned adapter)
{
	struct moe_client *client = connect_patiently(soak->daemon.admin_socket);
	struct moe_call call = { sizeof call, MOE_OP_LAYER, .rows = N_ROWS, .x.dtype = MOE_F32 };
	struct moe_error err;

	must(moe_load(client, SOURCE(MODEL, NULL, soak->models[model]), NULL, &err));
	must(moe_model_open(client, MODEL, &call.model, &err));
	soak->model_fingerprints[model] = moe_model_layer(call.model, 0)->fingerprint;
	if (adapter < N_VERSIONS) {
		must(moe_load(client, SOURCE(MODEL, ADAPTER, soak->adapters[adapter]), NULL, &err));
		must(moe_adapter_open(call.model, ADAPTER, &call.adapter, &err));
		soak->adapter_fingerprints[adapter] = moe_adapter_describe(call.adapter)->fingerprint;
	}
	must(moe_buffer_create(client, MOE_BUFFER_HOST, sizeof soak->inputs, &call.x.buffer, &err));
	call.y = call.x;
	for (call.layer = 0; call.layer < N_LAYERS; call.layer++) {
		must(moe_buffer_write(call.x.buffer, 0, soak->inputs, sizeof soak->inputs, &err));
		must(moe_run(client, &call, &err));
		must(moe_buffer_read(call.y.buffer, 0, soak->outputs[model][adapter][call.layer], sizeof soak->inputs,
				     &err));
	}
	moe_disconnect(client);
}

static void prepare(const char *device, bool confined)
{
	soak = mmap(NULL, sizeof *soak, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	if (soak == MAP_FAILED || !mkdtemp(folder))
		fail("cannot start: %s", strerror(errno));
	soak->on_gpu = strcmp(device, "cpu") != 0;
	for (unsigned i = 0; i < N_VERSIONS; i++) {
		synthesize(soak->models[i], "model", i, "--format", "bf16");
		synthesize(soak->adapters[i], "adapter", i, "--lora", "4");
	}
	synthesize(soak->spare, "spare", 0, "--format", "fp8");
	for (size_t i = 0; i < N_ROWS * HIDDEN; i++)
		soak->inputs[i / HIDDEN][i % HIDDEN] = (float)(2 * drand48() - 1);

	if (confined)
		confine(folder);
	start_daemon(device, confined);
	for (unsigned i = 0; i < N_VERSIONS * (N_VERSIONS + 1); i++)
		record_outputs(i % N_VERSIONS, i / N_VERSIONS);
}

/* ---- Running ---- */

static void spawn(struct process *process)
{
	size_t i = (size_t)(process - processes);
	void (*turn)(void) = i == N_CLIENTS ? operate
			     : i % 8 < 4    ? use_library
			     : i % 8 == 4   ? post_calls
			     : i % 8 == 5   ? count_replies
					    : misbehave;
	long seed = lrand48();

	*process = (struct process){ fork() };
	if (process->pid < 0)
		fail("cannot fork: %s", strerror(errno));
	if (process->pid > 0)
		return;
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	srand48(seed);
	while (!soak->ending)
		turn();
	_exit(EXIT_SUCCESS);
}

/* Returns whether it has ended as it should. */
static bool has_ended(const struct process *process, int options, int expected)
{
	int status;

	if (waitpid(process->pid, &status, options) == 0)
		return false;
	if (status != expected)
		fail("a client ended with the wait status %#x; the daemon's log is %s", status, soak->daemon.log);
	return true;
}

static void strike(struct process *process)
{
	if (below(2)) {
		kill(process->pid, SIGKILL);
		has_ended(process, 0, SIGKILL);
		spawn(process);
		kills++;
	} else {
		kill(process->pid, SIGSTOP);
		process->stopped_until_ns = now_ns() + below(2000) * NS_PER_MS;
		stops++;
	}
}

static void run_for(double seconds)
{
	const uint64_t end = now_ns() + (uint64_t)(seconds * NS_PER_S);
	const unsigned long checked = soak->checked, posted = soak->posted, changes = soak->changes;
	struct process *process;

	soak->ending = false;
	for (process = processes; process < processes + N_PROCESSES; process++)
		spawn(process);

	/* A slow machine gets longer, so that there is something to judge. */
	while (now_ns() < end || soak->checked < checked + N_CLIENTS || soak->posted == posted ||
	       soak->changes == changes) {
		usleep(below(2 * BLOW_INTERVAL_US) * (soak->on_gpu ? 5 : 1));
		strike(&processes[below(N_PROCESSES)]);
		for (process = processes; process < processes + N_PROCESSES; process++) {
			has_ended(process, WNOHANG, -1);
			if (process->stopped_until_ns && process->stopped_until_ns < now_ns()) {
				kill(process->pid, SIGCONT);
				process->stopped_until_ns = 0;
			}
		}
	}
	soak->ending = true;
	for (process = processes; process < processes + N_PROCESSES; process++)
		kill(process->pid, SIGCONT);
	for (process = processes; process < processes + N_PROCESSES; process++)
		has_ended(process, 0, 0);
}

/* ---- Judging ---- */

struct holdings {
	long descriptors, shared_mappings, counted_bytes, resident_kib;
};

static bool is_alone(struct moe_client *client, long *ret_bytes)
{
	struct moe_error err;
	char *text;

	must(moe_query(client, MOE_TOPIC_STATS, &text, &err));

	json_object *root = json_tokener_parse(text), *uses = json_object_object_get(root, "memory");
	bool alone = strstr(text, "\"clients\":1,\"buffers\":0,") && strstr(text, "\"requests_in_flight\":0,");
	*ret_bytes = 0;
	for (size_t i = 0; i < json_object_array_length(uses); i++)
		*ret_bytes +=
			json_object_get_int64(json_object_object_get(json_object_array_get_idx(uses, i), "bytes"));
	json_object_put(root);
	free(text);
	return alone;
}

static FILE *open_daemons(const char *name, char path[64])
{
	snprintf(path, 64, "/proc/%d/%s", (int)soak->daemon.pid, name);
	return fopen(path, "r");
}

/* With no client, and no model. */
static struct holdings take_stock(void)
{
	struct moe_client *client = connect_patiently(soak->daemon.admin_socket);
	struct holdings holdings = { 0 };
	char path[64], line[512];
	struct moe_error err;

	while (!is_alone(client, &holdings.counted_bytes))
		usleep(10000);
	await_metrics();
	must(moe_load(client, SOURCE("spare", NULL, soak->spare), NULL, &err));
	must(moe_reload(client, NULL, &err));
	must(moe_unload(client, SOURCE("spare"), NULL, &err));
	must(moe_unload(client, SOURCE(MODEL), NULL, &err));
	is_alone(client, &holdings.counted_bytes);

	FILE *maps = open_daemons("maps", path), *status = open_daemons("status", path);
	snprintf(path, sizeof path, "/proc/%d/fd", (int)soak->daemon.pid);
	DIR *fds = opendir(path);
	if (!maps || !status || !fds)
		fail("the daemon is gone");
	while (readdir(fds))
		holdings.descriptors++;
	while (fgets(line, sizeof line, maps))
		holdings.shared_mappings += strstr(line, "memfd:") != NULL;
	while (fgets(line, sizeof line, status))
		if (strncmp(line, "RssAnon:", 8) == 0 || strncmp(line, "RssShmem:", 9) == 0)
			holdings.resident_kib += strtol(strchr(line, ':') + 1, NULL, 10);
	fclose(maps);
	fclose(status);
	closedir(fds);

	must(moe_reload(client, NULL, &err));
	moe_disconnect(client);
	printf("%ld descriptors, %ld shared mappings, %ld bytes by its own count, %ld KiB resident\n",
	       holdings.descriptors - 2, holdings.shared_mappings, holdings.counted_bytes, holdings.resident_kib);
	return holdings;
}

int main(int argc, char **argv)
{
	const bool confined = argc > 1 && strcmp(argv[1], "--confined") == 0;

	argc -= confined;
	argv += confined;

	const double seconds = argc == 3 || argc == 4 ? strtod(argv[2], NULL) : 0;
	if (!(seconds > 0))
		fail("usage: soak [--confined] cpu|cuda SECONDS [SEED]");
	setlinebuf(stdout);
	srand48(argc == 4 ? strtol(argv[3], NULL, 10) : 1);
	prepare(argv[1], confined);

	run_for(seconds / WARM_UP_SHARE);
	const struct holdings before = take_stock();
	run_for(seconds);
	const struct holdings after = take_stock();

	printf("%lu requests had the right bits, %lu of them from mailboxes, and %lu found their handle stale, through "
	       "%lu changes, %lu kills, %lu stops and %lu misdeeds\n",
	       soak->checked, soak->posted, soak->stale, soak->changes, kills, stops, soak->misdeeds);
	if (after.descriptors != before.descriptors || after.shared_mappings != before.shared_mappings ||
	    after.counted_bytes != before.counted_bytes || after.resident_kib > before.resident_kib + SLACK_KIB)
		fail("the daemon has not returned to where it began");
	test_remove_folder(folder);
	return stop_daemon();
}
