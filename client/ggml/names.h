/* The names on which the back end and `moectl exec` agree. */
#pragma once

#define BACKEND_FILE "libggml-moed.so"
#define BACKEND_NAME "MOED"

/* A value for llama.cpp's --override-tensor that gives every layer's routed experts to the back end. */
#define BACKEND_OVERRIDE "\\.ffn_(gate|up|gate_up|down)_exps\\.=" BACKEND_NAME

#define MODEL_VARIABLE "MOED_MODEL"

/* Layers from this number up are for multi-token prediction. The daemon does not serve them, so llama.cpp keeps them.
 */
#define LAYER_COUNT_VARIABLE "MOED_LAYER_COUNT"
