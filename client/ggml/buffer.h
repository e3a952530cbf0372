/* The back end's type of buffer.
 *
 * llama.cpp makes one buffer for a model's experts, and others for the values within a graph. Either is an anonymous
 * mapping in which only the small tensors, and the inputs and results of blocks, are ever touched. */
#pragma once

#include "client/ggml/held.h"

/* Its `device` is set at registration. */
extern struct ggml_backend_buffer_type buffer_type;

/* The experts of layers from this number up are left to llama.cpp. It too is set at registration. */
extern uint32_t buffer_layer_count;

/* Says whether this is a tensor of experts in a buffer of this type. `tensor` may be NULL. */
bool buffer_holds(const struct ggml_tensor *tensor, struct experts_name *ret);

/* Gives the experts of the model that such a tensor belongs to. */
const struct held_experts *buffer_experts(const struct ggml_tensor *tensor);

/* Says whether any model that is loaded has given its experts to the back end. */
bool buffer_holds_any_model(void);

/* Allows llama.cpp to read a tensor. Other nodes of a block are never computed, so reading one is refused. */
void buffer_mark_result(struct ggml_tensor *tensor);
