/* Which of a model's layers have experts, by its config and its family's rule. */
#pragma once

#include "checkpoint/checkpoint.h"
#include "checkpoint/config/family.h"
#include "common/json_reader.h"

#define CONFIG_MAX_VOCABULARY (1 << 24)
#define DENSE_ADVICE "moed serves only experts, so run this model without it"

enum layer_kind {
	LAYER_DENSE,
	LAYER_ROUTED,
	LAYER_HASHED,	 /* a token's id chooses its experts */
	LAYER_UNDECIDED, /* implementations read the config differently, so the tensors must tell */
};

struct layer_list {
	uint32_t count;		/* counts dense layers too, but not those for multi-token prediction */
	uint32_t first_decoder; /* the number of the decoder's first layer; `count` if there is only one stack */
	uint32_t vocabulary;	/* 0 unless a layer is hashed */
	enum layer_kind kinds[CHECKPOINT_MAX_LAYERS];

	uint32_t n_moe;
	uint32_t moe[CHECKPOINT_MAX_LAYERS]; /* the numbers of the MoE layers, ascending */
};

/* *list starts zeroed. */
void layer_list_read(const struct json_reader *reader, const struct model_family *family, struct layer_list *list);

/* Fills in `moe` and `n_moe` from the kinds. An undecided layer counts as one with experts. */
void layer_list_gather(struct layer_list *list);

/* If the key has a list with a value for each layer, replaces that with the one value that the MoE layers share. */
void layer_list_reduce(const struct json_reader *reader, const struct layer_list *list, const char *key);
