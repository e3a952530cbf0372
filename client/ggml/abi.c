/* ggml has no stable ABI: it has renumbered its operations and grown its tables without changing its API version. Its
 * commit proves nothing either, since a package reports the commit of its recipe, or none. So each layout and number
 * that was compiled into the back end is put to the loaded ggml itself. */
#include "client/ggml/abi.h"

#include <stdlib.h>

#include "client/ggml/report.h"
#include "common/util.h"

#define OPERATION(name)                                                                                                \
	{                                                                                                              \
		GGML_OP_##name, #name                                                                                  \
	}

/* The operations that block.c names, in ascending order, since ggml does not check the bounds of its table of names. */
static const struct {
	enum ggml_op op;
	const char *name;
} operations[] = {
	OPERATION(NONE),    OPERATION(ADD),    OPERATION(ADD_ID),     OPERATION(MUL),	    OPERATION(DIV),
	OPERATION(SQR),	    OPERATION(REPEAT), OPERATION(MUL_MAT_ID), OPERATION(SCALE),	    OPERATION(CONT),
	OPERATION(RESHAPE), OPERATION(VIEW),   OPERATION(PERMUTE),    OPERATION(TRANSPOSE), OPERATION(GET_ROWS),
	OPERATION(CLAMP),   OPERATION(UNARY),  OPERATION(GLU),
};

static const char *missing_function(void)
{
	const char *missing = NULL;

#define NOTE_IF_MISSING(function) missing = (function) ? missing : #function
	EACH_GGML_FUNCTION(NOTE_IF_MISSING);
	return missing;
}

/* ggml does not tell its API version, but the back ends that it has accepted have it. */
static bool same_api_version(void)
{
	return ggml_backend_reg_count() == 0 || ggml_backend_reg_get(0)->api_version == GGML_BACKEND_API_VERSION;
}

static bool same_major_version(void)
{
	return strtol(ggml_version(), NULL, 10) == strtol(BUILT_FOR_GGML, NULL, 10);
}

/* The name follows every other field that the back end reads. */
static bool same_tensor_layout(void)
{
	const struct ggml_tensor tensor = { 0 };

	return ggml_get_name(&tensor) == tensor.name;
}

/* Each struct has a pointer after its table of functions, and ggml finds that pointer only if its table is as long. The
 * second element of each array is there for a ggml whose table is longer. */
static bool same_table_sizes(void)
{
	struct ggml_backend_reg reg;
	struct ggml_backend_device device[2] = { { .reg = &reg } };
	struct ggml_backend_buffer_type type[2] = { { .device = device } };
	struct ggml_backend backend[2] = { { .device = device } };

	if (ggml_backend_dev_backend_reg(device) != &reg || ggml_backend_buft_get_device(type) != device ||
	    ggml_backend_get_device(backend) != device)
		return false;

	/* A longer table would be filled from the stack, so a buffer that differs is not safe to free. */
	struct ggml_backend_buffer *buffer =
		ggml_backend_buffer_init(type, (struct ggml_backend_buffer_i){ 0 }, &reg, 1);
	if (buffer->buft != type || buffer->context != &reg)
		return false;
	ggml_backend_buffer_free(buffer);
	return true;
}

static bool same_operations(void)
{
	for (size_t i = 0; i < ARRAY_SIZE(operations); i++)
		if (strcmp(ggml_op_name(operations[i].op), operations[i].name) != 0)
			return false;
	return true;
}

/* A check may rely on those before it. */
static const struct {
	bool (*passes)(void);
	const char *subject;
} checks[] = {
	{ same_api_version, "back-end API" },		{ same_major_version, "major version" },
	{ same_tensor_layout, "layout of tensors" },	{ same_table_sizes, "layout of back ends" },
	{ same_operations, "numbering of operations" },
};

int abi_check(struct error *err)
{
	if (missing_function())
		return error_set(
			err, -ENOTSUP,
			"this program does not export ggml's %s(), so it is static or too old; build llama.cpp "
			"with -DBUILD_SHARED_LIBS=ON",
			missing_function());

	for (size_t i = 0; i < ARRAY_SIZE(checks); i++)
		if (!checks[i].passes())
			return error_set(err, -ENOTSUP,
					 "it was built for another llama.cpp, with ggml " BUILT_FOR_GGML
					 ". This one has ggml %s, whose %s differs; "
					 "build moed again with -Dllama_cpp= and its source",
					 ggml_version(), checks[i].subject);

	if (strcmp(ggml_version(), BUILT_FOR_GGML) != 0)
		report("it was built for ggml " BUILT_FOR_GGML ", not %s, but their layouts and numbers agree",
		       ggml_version());
	return 0;
}
