/* A PEFT LoRA folder, seen as an update to each MoE layer of a checkpoint. */
#pragma once

#include "daemon/checkpoint/checkpoint.h"

#define ADAPTER_WEIGHTS_FILE "adapter_model.safetensors"
#define ADAPTER_NAME_SIZE 128

struct checkpoint_adapter {
	uint32_t rank;	      /* the largest of the experts'; 0 if it changes none */
	uint64_t bytes;	      /* of the experts' tensors on disk */
	uint64_t fingerprint; /* of every tensor, and of the experts' factors */
	uint64_t identity; /* of samples of every expert's updates in every MoE layer, and of their factors; never 0 */

	/* A tensor for another module of a MoE block, such as its router; or empty. */
	char unapplied[ADAPTER_NAME_SIZE];
};

/* Checks every layer, by the config and the tensor headers. `name` is a folder or a hub id. *model must outlive the
 * adapter. */
int adapter_open(const struct model_config *model, const char *name, struct checkpoint_adapter **ret,
		 struct error *err);
void adapter_close(struct checkpoint_adapter *adapter);

/* Reads a MoE layer's updates and gives them to `use`, unless it has none. */
int adapter_read_layer(const struct checkpoint_adapter *adapter, uint32_t number, adapter_user *use, void *context,
		       struct error *err);
