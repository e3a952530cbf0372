#include "daemon/config/settings.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <strings.h>

#include "common/util.h"
#include "proto/paths.h"

#define LOOPBACK "127.0.0.1"

struct assignment {
	const struct setting *setting;
	void *field; /* has been zeroed, unless it is the list of sources */
	const char *base;
};

/* Reads decimal digits and moves *text past them. */
static bool scan_number(const char **text, uint32_t *ret)
{
	char *end;

	if (!isdigit((unsigned char)**text))
		return false;
	unsigned long long value = strtoull(*text, &end, 10);
	*text = end;
	*ret = (uint32_t)value;
	return value <= UINT32_MAX;
}

static int find_word(const char *const *words, const char *text)
{
	for (int i = 0; words[i]; i++)
		if (strcasecmp(words[i], text) == 0)
			return i;
	return -1;
}

static int parse_switch(const struct assignment *to, const char *text, struct error *err)
{
	int index = find_word((const char *const[]){ "no", "yes", "false", "true", "off", "on", "0", "1", NULL }, text);

	*(bool *)to->field = index % 2 == 1;
	return index < 0 ? error_set(err, -EINVAL, "expected yes or no") : 0;
}

/* Returns the word's index. */
static int choose_word(const struct assignment *to, const char *text, struct error *err)
{
	int index = find_word(to->setting->words, text);

	if (index >= 0)
		return index;
	error_format(err, -EINVAL, "expected %s", to->setting->words[0]);
	for (const char *const *word = to->setting->words + 1; *word; word++) {
		error_append(err, word[1] ? ", " : " or ");
		error_append(err, *word);
	}
	return -EINVAL;
}

static int parse_word(const struct assignment *to, const char *text, struct error *err)
{
	int index = choose_word(to, text, err);

	*(uint32_t *)to->field = (uint32_t)index;
	return MIN(index, 0);
}

static int store_text(const struct assignment *to, const char *folder, const char *text, struct error *err)
{
	size_t size = to->setting->size;

	if (!*text || (size_t)snprintf(to->field, size, "%s%s%s", folder, *folder ? "/" : "", text) >= size)
		return error_set(err, -EINVAL, "expected 1 to %zu bytes", size - 1);
	return 0;
}

static int parse_text(const struct assignment *to, const char *text, struct error *err)
{
	return store_text(to, "", text, err);
}

static int parse_word_as_text(const struct assignment *to, const char *text, struct error *err)
{
	int index = choose_word(to, text, err);

	return index < 0 ? index : store_text(to, "", to->setting->words[index], err);
}

static int parse_path(const struct assignment *to, const char *text, struct error *err)
{
	return store_text(to, to->base && *text != '/' ? to->base : "", text, err);
}

static int parse_number(const struct assignment *to, const char *text, struct error *err)
{
	uint32_t *value = to->field, min = to->setting->min, max = to->setting->max;

	if (!scan_number(&text, value) || *text || *value < min || *value > max)
		return error_set(err, -EINVAL, "expected a whole number from %u to %u", min, max);
	return 0;
}

static int parse_real(const struct assignment *to, const char *text, struct error *err)
{
	double *value = to->field;
	char *end;

	*value = strtod(text, &end);
	if (end == text || *end || !isfinite(*value) || *value < 0)
		return error_set(err, -EINVAL, "expected a number that is at least 0");
	return 0;
}

static bool scan_word(const char **text, const char *word)
{
	const bool found = strncasecmp(*text, word, strlen(word)) == 0;

	*text += found ? strlen(word) : 0;
	return found;
}

static bool scan_mark(const char **text, const char *mark)
{
	*text += strspn(*text, " ");

	const bool found = scan_word(text, mark);
	*text += strspn(*text, " ");
	return found;
}

static bool scan_device(const char **text, struct device_choice *ret)
{
	ret->kind = scan_word(text, "auto") ? DEVICE_AUTO : scan_word(text, "cpu") ? DEVICE_CPU : DEVICE_CUDA;
	if (ret->kind != DEVICE_CUDA)
		return true;
	return scan_word(text, "cuda") && (!scan_word(text, ":") || scan_number(text, &ret->ordinal));
}

static int parse_device(const struct assignment *to, const char *text, struct error *err)
{
	if (!scan_device(&text, to->field) || *text)
		return error_set(err, -EINVAL, "expected auto, cpu, cuda or cuda:N");
	return 0;
}

/* A bare number would leave people guessing at the unit. */
static int parse_share(const struct assignment *to, const char *text, struct error *err)
{
	static const char *const units[] = { "M", "MiB", "MB", "G", "GiB", "GB", "%", NULL };
	static const double bytes[] = { 0x1p20, 0x1p20, 1e6, 0x1p30, 0x1p30, 1e9, 0 };
	struct memory_share *share = to->field;
	char *end;
	const double amount = strtod(text, &end);
	const int unit = find_word(units, end + strspn(end, " "));

	if (unit >= 0 && bytes[unit] == 0 && amount > 0 && amount <= 100)
		share->percent = amount;
	else if (unit >= 0 && amount * bytes[unit] >= 1 && amount * bytes[unit] < 0x1p60)
		share->bytes = (uint64_t)(amount * bytes[unit]);
	else
		return error_set(err, -EINVAL, "expected a size such as 20G or 512M, or a share of up to 100%%");
	return 0;
}

static int parse_endpoint(const struct assignment *to, const char *text, struct error *err)
{
	const char *colon = strrchr(text, ':'), *digits = colon ? colon + 1 : text;
	const char *host = colon ? text : LOOPBACK;
	size_t length = colon ? (size_t)(colon - text) : strlen(LOOPBACK);
	bool bracketed = length >= 2 && host[0] == '[' && host[length - 1] == ']';
	struct endpoint *endpoint = to->field;
	uint32_t port;

	if (bracketed) {
		host++;
		length -= 2;
	}
	if (!scan_number(&digits, &port) || *digits || port > UINT16_MAX || length == 0 ||
	    length >= sizeof endpoint->host || (!bracketed && memchr(host, ':', length)))
		return error_set(err, -EINVAL, "expected a port, or an address such as 0.0.0.0:9466 or [::]:9466");
	snprintf(endpoint->host, sizeof endpoint->host, "%.*s", (int)length, host);
	snprintf(endpoint->port, sizeof endpoint->port, "%u", port);
	return 0;
}

static bool scan_range(const char **text, struct layer_range *ret)
{
	if (!scan_number(text, &ret->first))
		return false;
	ret->last = ret->first;
	if (**text != '-')
		return true;
	++*text;
	return scan_number(text, &ret->last) && ret->last >= ret->first;
}

static int parse_layers(const struct assignment *to, const char *text, struct error *err)
{
	struct layer_ranges *ranges = to->field;

	do {
		if (ranges->count == CONFIG_MAX_LAYER_RANGES)
			return error_set(err, -E2BIG, "more than %d ranges", CONFIG_MAX_LAYER_RANGES);
		text += strspn(text, " ");
		if (!scan_range(&text, &ranges->items[ranges->count++]) || (*text && *text != ','))
			return error_set(err, -EINVAL, "expected layer numbers and ascending ranges, such as 0-3,7");
	} while (*text++);
	return 0;
}

static int refuse_overlap(const struct layer_ranges *ranges, struct error *err)
{
	for (const struct layer_range *a = ranges->items; a < ranges->items + ranges->count; a++)
		for (const struct layer_range *b = ranges->items; b < a; b++)
			if (a->first <= b->last && b->first <= a->last)
				return error_set(err, -EINVAL, "layer %u is placed twice", MAX(a->first, b->first));
	return 0;
}

/* A device is for all the ranges since the one before it. */
static int parse_place(const struct assignment *to, const char *text, struct error *err)
{
	struct placement *place = to->field;
	struct layer_ranges *ranges = &place->layers;
	uint32_t placed = 0;
	bool good;

	do {
		if (ranges->count == CONFIG_MAX_LAYER_RANGES)
			return error_set(err, -E2BIG, "more than %d ranges", CONFIG_MAX_LAYER_RANGES);
		if (!place->has_rest && placed == ranges->count && scan_word(&text, "rest")) {
			good = place->has_rest = scan_mark(&text, "=") && scan_device(&text, &place->rest);
			continue;
		}
		good = scan_range(&text, &ranges->items[ranges->count++]);
		if (good && scan_mark(&text, "=")) {
			good = scan_device(&text, &place->of_range[placed]);
			while (++placed < ranges->count)
				place->of_range[placed] = place->of_range[placed - 1];
		}
	} while (good && scan_mark(&text, ","));
	if (!good || *text || placed < ranges->count)
		return error_set(err, -EINVAL, "expected layers and their devices, such as 0-5,9=cuda:0,rest=cpu");
	return refuse_overlap(ranges, err);
}

static int add_source(const struct assignment *to, const char *text, const char *adapter_of, struct error *err)
{
	struct source source;

	int r = source_parse(&source, text, err);
	if (r == 0 && to->base)
		r = source_anchor(&source, to->base, err);
	return r < 0 ? r : source_list_add(to->field, &source, adapter_of, err);
}

/* The first model also gets the adapters before it. */
static int parse_model(const struct assignment *to, const char *text, struct error *err)
{
	struct source_list *list = to->field;

	int r = add_source(to, text, NULL, err);
	for (size_t i = 0; r == 0 && !*list->entries[i].model; i++)
		memcpy(list->entries[i].model, list->entries[list->count - 1].model, SOURCE_NAME_SIZE);
	return r;
}

static int parse_adapter(const struct assignment *to, const char *text, struct error *err)
{
	const struct source_list *list = to->field;

	return add_source(to, text, list->count ? list->entries[list->count - 1].model : "", err);
}

#define FIELD(name) offsetof(struct config, name), sizeof(((struct config *)NULL)->name)
#define WORDS(...)                                                                                                     \
	.words = (const char *const[])                                                                                 \
	{                                                                                                              \
		__VA_ARGS__, NULL                                                                                      \
	}

const struct setting settings[] = {
	{ "model", "[NAME=]PATH", NULL, "a Hugging Face checkpoint or a GGUF file to serve; may be repeated",
	  SETTING_LIST, parse_model, FIELD(sources) },
	{ "adapter", "[NAME=]DIR", NULL, "a PEFT LoRA adapter for the model before it; may be repeated", SETTING_LIST,
	  parse_adapter, FIELD(sources) },
	{ "layers", "LIST", NULL, "serve only these layers, such as 0-3,7", SETTING_LIVE, parse_layers,
	  FIELD(loading.layers) },
	{ "activations", "MODE", "auto", "exact, quantized, bf16, or auto, which is quantized only for a GGUF",
	  SETTING_LIVE, parse_word, FIELD(loading.activations), WORDS("auto", "exact", "quantized", "bf16") },
	{ "log-level", "LEVEL", "info", "error, warning, info or debug", SETTING_LIVE, parse_word, FIELD(log_level),
	  WORDS("error", "warning", "info", "debug") },
	{ "input-timeout-ms", "N", "30000", "how long a request may wait for its CUDA event", SETTING_LIVE,
	  parse_number, FIELD(input_timeout_ms), 1, UINT32_MAX },
	{ "drain-timeout-ms", "N", "10000", "how long requests may still run after SIGTERM", SETTING_LIVE, parse_number,
	  FIELD(drain_timeout_ms), 0, UINT32_MAX },
	{ "tune-timeout-ms", "N", "120000", "how long the trial of one tactic may take", SETTING_LIVE, parse_number,
	  FIELD(tune_timeout_ms), 1, UINT32_MAX },
	{ "load-balance-alpha", "X", "0.01", "the factor of the reported load-balance loss", SETTING_LIVE, parse_real,
	  FIELD(load_balance_alpha) },

	{ "device", "DEVICE", "auto", "auto, cpu, cuda or cuda:N; auto fills a GPU and gives the CPU the rest",
	  SETTING_FIXED, parse_device, FIELD(device) },
	{ "place", "LIST", NULL, "other devices for some layers, such as 0-5=cuda:0,rest=cpu", SETTING_FIXED,
	  parse_place, FIELD(place) },
	{ "gpu-memory", "SIZE", NULL, "the most to take of each GPU: such as 20G, or 50% of what is free at the start",
	  SETTING_FIXED, parse_share, FIELD(gpu_memory) },
	{ "parallel", "MODE", "none", "expert or tensor: how to split the experts over the ranks of mpirun or srun",
	  SETTING_FIXED, parse_word, FIELD(parallel), WORDS("none", "expert", "tensor") },
	{ "tensor-ranks", "N", NULL, "how many ranks share each expert (default 1, or all with --parallel tensor)",
	  SETTING_FIXED, parse_number, FIELD(tensor_ranks), 1, 1024 },
	{ "placement", "FILE", NULL, "which ranks hold which experts, from moectl placement", SETTING_FIXED, parse_path,
	  FIELD(placement) },
	{ "rank-timeout-ms", "N", "10000", "how long a rank may be silent before the job ends", SETTING_FIXED,
	  parse_number, FIELD(rank_timeout_ms), 500, UINT32_MAX },
	{ "direct", "MODE", "none",
	  "cpu lets clients run the CPU's layers themselves; all the GPU's too, which they can then overwrite",
	  SETTING_FIXED, parse_word, FIELD(direct), WORDS("none", "cpu", "all") },
	{ "threads", "N", "0", "CPU threads; 0 is one per usable core", SETTING_FIXED, parse_number, FIELD(threads), 0,
	  1024 },
	{ "cpu-kernels", "NAME", NULL, "CPU kernels, such as avx2, in place of the best that run here", SETTING_FIXED,
	  parse_word_as_text, FIELD(cpu_kernels),
	  WORDS("avx512-bf16", "avx512-vnni", "avx512", "avx-vnni", "avx2", "neon-i8mm", "neon", "portable") },
	{ "tactic", "NAME", "auto", "GPU kernels: auto, all, or one of mma-sync, mma-pdl, wgmma and fused",
	  SETTING_FIXED, parse_word_as_text, FIELD(tactic),
	  WORDS("auto", "all", "mma-sync", "mma-pdl", "wgmma", "fused") },
	{ "cache-dir", "DIR", NULL, "for the trials of tactics (default $CACHE_DIRECTORY, or ~/.cache/moed)",
	  SETTING_FIXED, parse_path, FIELD(cache_dir) },
	{ "socket", "PATH", NULL, "where clients connect (default $MOED_SOCKET, or " DEFAULT_SOCKET ")", SETTING_FIXED,
	  parse_path, FIELD(socket) },
	{ "socket-group", "NAME", NULL, "the group that may connect there (default the daemon's own)", SETTING_FIXED,
	  parse_text, FIELD(socket_group) },
	{ "admin-socket", "PATH", NULL,
	  "where operators connect (default a given socket with .admin, or " DEFAULT_ADMIN_SOCKET ")", SETTING_FIXED,
	  parse_path, FIELD(admin_socket) },
	{ "metrics", "[HOST:]PORT", NULL, "serve Prometheus metrics; HOST is " LOOPBACK " by default", SETTING_FIXED,
	  parse_endpoint, FIELD(metrics) },
	{ "max-batch-tokens", "N", "4096", "the most rows in a batch; longer requests run in chunks", SETTING_FIXED,
	  parse_number, FIELD(max_batch_tokens), 1, 1u << 24 },
	{ "no-batching", NULL, NULL, "run each request by itself", SETTING_FIXED, parse_switch, FIELD(no_batching) },
	{ "no-cuda-ipc", NULL, NULL, "refuse clients' own GPU memory and events", SETTING_FIXED, parse_switch,
	  FIELD(no_cuda_ipc) },
	{ "max-host-buffer-mib", "N", "0",
	  "for all clients' host buffers; 0 is 3/4 of the memory that the weights leave", SETTING_FIXED, parse_number,
	  FIELD(max_host_buffer_mib), 0, 1u << 26 },
	{ "max-gpu-buffer-mib", "N", "8192", "for the GPU buffers that the daemon makes for clients", SETTING_FIXED,
	  parse_number, FIELD(max_gpu_buffer_mib), 0, 1u << 26 },
	{ "max-upload-mib", "N", "4096", "for the adapters that clients send; 0 refuses them", SETTING_FIXED,
	  parse_number, FIELD(max_upload_mib), 0, 1u << 26 },
	{ "recent-ms", "N", "10000", "how far back the recent statistics reach", SETTING_FIXED, parse_number,
	  FIELD(recent_ms), 100, UINT32_MAX },

	{ "config", "FILE", NULL, "read options from this file", SETTING_FLAG_ONLY, parse_path, FIELD(file) },
	{ "check-config", NULL, NULL,
	  "check the options and the checkpoints' headers, and exit; alone, those of " CONFIG_DEFAULT_FILE,
	  SETTING_FLAG_ONLY, parse_switch, FIELD(check) },
	{ "help", NULL, NULL, "show this and exit", SETTING_FLAG_ONLY, parse_switch, FIELD(help) },
	{ "version", NULL, NULL, "show the version and exit", SETTING_FLAG_ONLY, parse_switch, FIELD(version) },
};

int setting_apply(const struct setting *setting, const char *text, const char *base, struct config *config,
		  struct error *err)
{
	const struct assignment to = { setting, (char *)config + setting->offset, base };

	if (setting->kind != SETTING_LIST)
		memset(to.field, 0, setting->size);
	return setting->parse(&to, text, err);
}
