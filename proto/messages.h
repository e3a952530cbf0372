/* The generated message types, and short ways to fill a oneof. */
#pragma once

#include "proto/moe.pb-c.h"

/* Lets a cast turn the protocol's operations and dtypes into those of another enum. The arguments are its prefixes. */
#define SAME_AS_WIRE(ours, wire, name) _Static_assert((int)ours##name == wire##name, #name)
#define ASSERT_WIRE_ENUMS(op, dtype)                                                                                   \
	SAME_AS_WIRE(op, MOE__OP__OP_, EXPERTS);                                                                       \
	SAME_AS_WIRE(op, MOE__OP__OP_, LAYER);                                                                         \
	SAME_AS_WIRE(op, MOE__OP__OP_, ROUTE);                                                                         \
	SAME_AS_WIRE(dtype, MOE__DTYPE__DTYPE_, F32);                                                                  \
	SAME_AS_WIRE(dtype, MOE__DTYPE__DTYPE_, BF16);                                                                 \
	SAME_AS_WIRE(dtype, MOE__DTYPE__DTYPE_, F16);                                                                  \
	SAME_AS_WIRE(dtype, MOE__DTYPE__DTYPE_, I32);                                                                  \
	SAME_AS_WIRE(dtype, MOE__DTYPE__DTYPE_, I64);                                                                  \
	SAME_AS_WIRE(dtype, MOE__DTYPE__DTYPE_, F8_E4M3)

/* Calls a macro with the name of each activation. */
#define EACH_ACTIVATION(call)                                                                                          \
	call(SWIGLU);                                                                                                  \
	call(SWIGLU_STEP);                                                                                             \
	call(GEGLU);                                                                                                   \
	call(GEGLU_TANH);                                                                                              \
	call(GELU);                                                                                                    \
	call(GELU_TANH);                                                                                               \
	call(SILU);                                                                                                    \
	call(RELU);                                                                                                    \
	call(RELU_SQUARED);                                                                                            \
	call(IDENTITY);                                                                                                \
	call(SITU)

/* COMMAND(QUERY, query, &query) */
#define COMMAND(CASE, member, value)                                                                                   \
	(&(Moe__Command){ PROTOBUF_C_MESSAGE_INIT(&moe__command__descriptor), .body_case = MOE__COMMAND__BODY_##CASE,  \
			  .member = (value) })

/* ADD_BUFFER(NEW_MEMFD, new_memfd, &memfd), which is a command. */
#define ADD_BUFFER(CASE, member, value)                                                                                \
	COMMAND(ADD_BUFFER, add_buffer,                                                                                \
		(&(Moe__AddBuffer){ PROTOBUF_C_MESSAGE_INIT(&moe__add_buffer__descriptor),                             \
				    .source_case = MOE__ADD_BUFFER__SOURCE_##CASE, .member = (value) }))

/* REPLY(id, RESULT, result, &result) */
#define REPLY(id_, CASE, member, value)                                                                                \
	(&(Moe__Reply){ PROTOBUF_C_MESSAGE_INIT(&moe__reply__descriptor), .id = (id_),                                 \
			.body_case = MOE__REPLY__BODY_##CASE, .member = (value) })

#define DONE(id) REPLY(id, DONE, done, &(Moe__Done)MOE__DONE__INIT)
