/* What a GGUF's keys and tensor headers say about its MoE layers. */
#pragma once

#include "checkpoint/config/model_config.h"
#include "checkpoint/container/shards.h"

/* The values of the key expert_gating_func, by enum router_score. The sparse mixer has none. */
extern const uint32_t gguf_gating_functions[ROUTER_SPARSE_MIXER + 1];

/* Reads the config of shards that shards_open_gguf() opened. An error names the file and the key. */
int gguf_config_read(struct model_config *config, const struct shards *shards, struct error *err);
