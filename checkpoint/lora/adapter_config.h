/* What PEFT's adapter_config.json says about a LoRA adapter. Modules and parameters go by their names in the model. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/json_file.h"

#define ADAPTER_CONFIG_FILE "adapter_config.json"
#define ADAPTER_WEIGHTS_FILE "adapter_model.safetensors"
#define PEFT_VERSION(major, minor, patch) (((major)*1000 + (minor)) * 1000 + (patch))

struct adapter_config {
	uint32_t rank; /* the rank of every update; 0 if rank_pattern lets ranks differ */
	double alpha;
	bool rslora;
	uint64_t peft_version; /* 0 if it is not recorded, as before 0.18 */
	bool grouped_gate_up,
		grouped_down; /* that fused B keeps each expert's columns together, where PEFT deals them out */
	struct alpha_pattern *patterns;
	size_t n_patterns;
	json_object *json; /* the whole file, which holds the patterns' texts */

	/* Matching fails once the thread has run for this long. It is 0 unless an upload is being checked. */
	uint64_t match_until_ns;
};

/* *config starts zeroed, and must be freed whatever the result. An error names the file and the key. */
int adapter_config_load(struct adapter_config *config, const char *folder, struct error *err);
int adapter_config_load_upload(struct adapter_config *config, struct file_upload upload, struct error *err);
void adapter_config_free(struct adapter_config *config);

bool adapter_targets(const struct adapter_config *config, const char *parameter);

/* Gives the factor by which the product B A of the named module is scaled. */
int adapter_factor(const struct adapter_config *config, const char *name, uint32_t rank, float *ret, struct error *err);
