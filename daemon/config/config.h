/* The daemon's options: the defaults, then those of a file, then those of the command line. */
#pragma once

#include <stdint.h>
#include <stdio.h>

#include "daemon/config/source_list.h"
#include "kernels/backend.h"

#define CONFIG_DEFAULT_FILE "/etc/moed/moed.conf"
#define CONFIG_MAX_LAYER_RANGES 256

struct layer_ranges {
	uint32_t count;
	struct layer_range {
		uint32_t first, last;
	} items[CONFIG_MAX_LAYER_RANGES];
};

/* Returns the index of the first range that has the layer, or ranges->count if none has. */
uint32_t layer_ranges_find(const struct layer_ranges *ranges, uint32_t layer);

/* These options say how a checkpoint is loaded. Unused bytes are zero, so that memcmp() compares two. */
struct load_options {
	struct layer_ranges layers; /* The layers to load; an empty list selects every layer. */
	uint32_t activations;
};

enum {
	ACTIVATIONS_AUTO,
	ACTIVATIONS_EXACT,
	ACTIVATIONS_QUANTIZED,
	ACTIVATIONS_BF16,
};

enum {
	DIRECT_NONE,
	DIRECT_CPU,
	DIRECT_ALL
};

enum {
	PARALLEL_NONE,
	PARALLEL_EXPERT,
	PARALLEL_TENSOR
};

struct device_choice {
	enum {
		DEVICE_AUTO,
		DEVICE_CPU,
		DEVICE_CUDA
	} kind;
	uint32_t ordinal;
};

struct placement {
	struct layer_ranges layers; /* The ranges of layers that --place names, which do not overlap. */
	struct device_choice of_range[CONFIG_MAX_LAYER_RANGES];
	bool has_rest;
	struct device_choice rest;
};

/* An amount of a GPU's memory, in bytes or as a percentage. At least one of the fields is 0. */
struct memory_share {
	uint64_t bytes;
	double percent;
};

struct config {
	int argc; /* the command line is kept so that a reload can read it again */
	char **argv;
	char file[PATH_MAX]; /* Path of the config file. Like every string here, it is empty if it is not set. */

	struct source_list sources;
	struct load_options loading;
	char socket[PATH_MAX], admin_socket[PATH_MAX];
	char socket_group[256];
	struct endpoint {
		char host[256];
		char port[8];
	} metrics;
	struct device_choice device;
	struct placement place;
	struct memory_share gpu_memory;
	uint32_t parallel, tensor_ranks, rank_timeout_ms;
	char placement[PATH_MAX];
	uint32_t threads, direct;
	char cpu_kernels[32], tactic[32];
	char cache_dir[PATH_MAX];
	uint32_t max_batch_tokens;
	uint32_t input_timeout_ms, drain_timeout_ms, tune_timeout_ms, recent_ms;
	uint32_t max_host_buffer_mib, max_gpu_buffer_mib, max_upload_mib;
	double load_balance_alpha;
	uint32_t log_level; /* enum log_level */
	bool no_batching, no_cuda_ipc;
	bool check, help, version;
};

/* The config keeps argv. Call config_free() whatever the result. An error names the flag, or the file and line. */
int config_read(struct config *config, int argc, char **argv, struct error *err);
void config_free(struct config *config);

/* Returns the name of the next option that differs and that only a restart changes, or NULL. Start *cursor at 0. */
const char *config_next_fixed_change(const struct config *running, const struct config *wanted, size_t *cursor);

/* Moves the options that a reload can change from `wanted` to `running`. */
void config_adopt(struct config *running, struct config *wanted);

struct backend_options config_backend_options(const struct config *config, uint32_t ordinal);

struct device_choice config_device_of(const struct config *config, uint32_t layer);

/* Returns the path at which clients connect, unless systemd passes the socket in. */
const char *config_socket(const struct config *config);

void config_print_help(FILE *out);
