/* What the back end takes from ggml, and the check that the ggml which has loaded it agrees with these headers. */
#pragma once

#include <ggml-backend-impl.h>

#include "common/error.h"

/* The back end calls only these functions. They are weak, so that it loads even into a program that exports none of
 * them, and can then say why it stops. If it failed to load, some programs would carry on without it. */
#define EACH_GGML_FUNCTION(call)                                                                                       \
	call(ggml_backend_buffer_free);                                                                                \
	call(ggml_backend_buffer_init);                                                                                \
	call(ggml_backend_buft_get_device);                                                                            \
	call(ggml_backend_buft_is_host);                                                                               \
	call(ggml_backend_dev_backend_reg);                                                                            \
	call(ggml_backend_dev_by_type);                                                                                \
	call(ggml_backend_get_device);                                                                                 \
	call(ggml_backend_reg_count);                                                                                  \
	call(ggml_backend_reg_get);                                                                                    \
	call(ggml_get_name);                                                                                           \
	call(ggml_graph_n_nodes);                                                                                      \
	call(ggml_graph_node);                                                                                         \
	call(ggml_nbytes);                                                                                             \
	call(ggml_op_desc);                                                                                            \
	call(ggml_op_name);                                                                                            \
	call(ggml_version)

#define DECLARE_WEAK(function) extern __typeof__(function)(function) __attribute__((weak))
EACH_GGML_FUNCTION(DECLARE_WEAK);

/* Call this before any function of ggml. */
int abi_check(struct error *err);
