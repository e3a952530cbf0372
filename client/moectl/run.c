/* Runs one layer on the tensors of a file. */
#include <stdlib.h>

#include "checkpoint/safetensors.h"
#include "client/moectl/session.h"
#include "common/util.h"

#define TENSOR_ALIGNMENT 256

static long layer_number, buffers;
static const char *adapter_name;

/* A tensor of the call, and its place in the one buffer. */
struct operand {
	const char *name;	     /* in the file that it comes from or goes to */
	const struct tensor *source; /* NULL in an output */
	enum dtype dtype;
	struct tensor_shape shape;
	struct moe_tensor *target;
};

struct run_job {
	struct moe_call call;
	struct operand operands[5];
	size_t n_operands;
	size_t buffer_size;
};

static size_t operand_size(const struct operand *operand)
{
	return shape_elements(&operand->shape) * dtype_size(operand->dtype);
}

static void add_operand(struct run_job *job, struct operand operand)
{
	*operand.target = (struct moe_tensor){ .offset = job->buffer_size, .dtype = operand.dtype };
	job->buffer_size += ROUND_UP(operand_size(&operand) + 1, TENSOR_ALIGNMENT); /* never empty */
	job->operands[job->n_operands++] = operand;
}

static int add_input(struct run_job *job, const struct tensor *tensor, bool integer, struct tensor_shape shape,
		     struct moe_tensor *target, struct error *err)
{
	if (integer ? !dtype_is_integer(tensor->dtype) : !dtype_is_float(tensor->dtype))
		return error_set(err, -EINVAL, "%s is %s, and must be %s", tensor->name, tensor->type,
				 integer ? "I32 or I64" : "F32, BF16 or F16");
	if (!shape_equal(&tensor->shape, &shape))
		return error_set(err, -EINVAL, "%s has shape %s, and must have %s", tensor->name,
				 shape_show(&tensor->shape).text, shape_show(&shape).text);
	add_operand(job, (struct operand){ tensor->name, tensor, tensor->dtype, shape, target });
	return 0;
}

static int plan_experts(struct run_job *job, const struct tensor *ids, const struct tensor *weights,
			const struct moe_layer_info *layer, struct error *err)
{
	struct moe_call *call = &job->call;
	uint64_t top_k = ids->shape.rank == 2 ? ids->shape.dims[1] : layer->top_k;

	if (top_k < 1 || top_k > layer->max_top_k)
		return error_set(err, -EINVAL, "expert_ids has shape %s, and may have 1 to %u columns",
				 shape_show(&ids->shape).text, layer->max_top_k);
	call->op = MOE_OP_EXPERTS;
	call->top_k = (uint32_t)top_k;

	int r = add_input(job, ids, true, SHAPE(call->rows, top_k), &call->ids, err);
	return r < 0 || !weights ? r : add_input(job, weights, false, SHAPE(call->rows, top_k), &call->weights, err);
}

static int plan_layer(struct run_job *job, const struct tensor *token_ids, const struct moe_layer_info *layer,
		      struct error *err)
{
	struct moe_call *call = &job->call;
	struct tensor_shape routing = SHAPE(call->rows, layer->top_k);

	call->op = MOE_OP_LAYER;
	add_operand(job, (struct operand){ "expert_ids", NULL, DTYPE_I32, routing, &call->ids });
	add_operand(job, (struct operand){ "expert_weights", NULL, DTYPE_F32, routing, &call->weights });
	if (!token_ids)
		return 0;
	return add_input(job, token_ids, true, token_ids->shape.rank == 2 ? SHAPE(call->rows, 1) : SHAPE(call->rows),
			 &call->token_ids, err);
}

static int plan(struct run_job *job, const struct safetensors *file, const struct moe_layer_info *layer,
		struct error *err)
{
	const struct tensor *x = safetensors_find(file, "input");
	const struct tensor *ids = safetensors_find(file, "expert_ids");
	const struct tensor *weights = safetensors_find(file, "expert_weights");
	struct moe_call *call = &job->call;

	if (!x)
		return error_set(err, -EINVAL, "there is no tensor called input");
	if (x->shape.rank != 2 || x->shape.dims[0] > UINT32_MAX)
		return error_set(err, -EINVAL, "input has shape %s, and must have [tokens, %u]",
				 shape_show(&x->shape).text, layer->hidden);
	if (weights && !ids)
		return error_set(err, -EINVAL, "expert_weights needs expert_ids");

	call->rows = (uint32_t)x->shape.dims[0];
	int r = add_input(job, x, false, SHAPE(call->rows, ids ? layer->expert_hidden : layer->hidden), &call->x, err);
	if (r < 0)
		return r;
	add_operand(job, (struct operand){ "output", NULL, x->dtype, x->shape, &call->y });
	if (ids)
		return plan_experts(job, ids, weights, layer, err);
	return plan_layer(job, safetensors_find(file, "token_ids"), layer, err);
}

static int send_inputs(struct run_job *job, struct moe_buffer *buffer, struct error *err)
{
	int r = 0;

	for (struct operand *operand = job->operands; r == 0 && operand < job->operands + job->n_operands; operand++) {
		void *data = NULL;

		operand->target->buffer = buffer;
		if (!operand->source)
			continue;
		r = tensor_load(operand->source, &data, err);
		if (r == 0)
			r = moe_buffer_write(buffer, operand->target->offset, data, operand_size(operand),
					     MOE_ERROR(err));
		free(data);
	}
	return r;
}

static int save_outputs(const struct run_job *job, struct moe_buffer *buffer, const char *path, struct error *err)
{
	struct tensor_out outputs[ARRAY_SIZE(job->operands)];
	size_t n = 0;

	char *copy = malloc(moe_buffer_size(buffer));
	if (!copy)
		return error_no_memory(err);
	for (const struct operand *operand = job->operands; operand < job->operands + job->n_operands; operand++)
		if (!operand->source)
			outputs[n++] = (struct tensor_out){ operand->name, operand->dtype, operand->shape,
							    copy + operand->target->offset };

	int r = moe_buffer_read(buffer, 0, copy, moe_buffer_size(buffer), MOE_ERROR(err));
	if (r == 0)
		r = safetensors_write(path, outputs, n, err);
	free(copy);
	return r;
}

static void print_report(const struct moe_result *result)
{
	const struct moe_routing_report *report = result->report;
	json_object *root = json_object_new_object();

	json_add_counts(root, "expert_counts", report->expert_counts, report->n_experts);
	json_add_real(root, "imbalance", report->imbalance);
	json_add_text(root, "imbalance_level", report->imbalance_level);
	json_add_real(root, "chance_imbalance", report->chance_imbalance);
	json_add_count(root, "most_loaded", report->most_loaded);
	json_add_count(root, "least_loaded", report->least_loaded);
	json_add_real(root, "load_balance_loss", report->load_balance_loss);
	json_add_real(root, "z_loss", report->z_loss);
	json_add_real(root, "queue_us", (double)result->queue_ns / NS_PER_US);
	json_add_real(root, "compute_us", (double)result->compute_ns / NS_PER_US);
	print_json(root);
}

/* The session owns the buffer and the request. */
static int run_file(const struct session *session, enum moe_buffer_kind kind, const struct safetensors *file,
		    char **paths, struct error *err)
{
	struct run_job job = {
		.call = { .size = sizeof job.call, .model = session->model, .layer = (uint32_t)layer_number }
	};
	const struct moe_layer_info *layer = moe_model_layer(session->model, job.call.layer);
	struct moe_buffer *buffer;
	struct moe_request *request;

	if (!layer)
		return error_set(err, -ENOENT, "layer %ld of %s is not served; `moectl models` lists those that are",
				 layer_number, moe_model_describe(session->model)->name);
	int r = plan(&job, file, layer, err);
	if (r < 0) {
		error_prefix(err, "%s", paths[0]);
		return r;
	}
	job.call.flags = as_json ? MOE_CALL_REPORT : 0;
	if (adapter_name && (r = moe_adapter_open(session->model, adapter_name, &job.call.adapter, MOE_ERROR(err))) < 0)
		return r;

	if ((r = moe_buffer_create(session->client, kind, job.buffer_size, &buffer, MOE_ERROR(err))) < 0 ||
	    (r = send_inputs(&job, buffer, err)) < 0 ||
	    (r = moe_request_create(session->client, &job.call, &request, MOE_ERROR(err))) < 0 ||
	    (r = moe_submit(request, MOE_ERROR(err))) < 0 || (r = moe_wait(request, MOE_FOREVER, MOE_ERROR(err))) < 0 ||
	    (r = save_outputs(&job, buffer, paths[1], err)) < 0)
		return r;
	if (as_json)
		print_report(moe_request_result(request));
	return 0;
}

static int run(const struct globals *globals, char **operands, struct error *err)
{
	struct safetensors *file;
	struct session session;

	int r = safetensors_open(operands[0], &file, err);
	if (r < 0)
		return r;

	r = session_open(&session, globals, err);
	if (r == 0) {
		r = run_file(&session, MOE_BUFFER_HOST + buffers, file, operands, err);
		moe_disconnect(session.client);
	}
	safetensors_close(file);
	return r;
}

static const struct flag flags[] = {
	{ "layer", "L", "the layer, by the model's own number", .integer = &layer_number, .max = UINT32_MAX,
	  .required = true },
	{ "adapter", "NAME", "a LoRA adapter that the daemon holds", .text = &adapter_name },
	BUFFERS_FLAG(&buffers),
	{ "json", NULL, "print the routing report", .on = &as_json },
	{ NULL },
};

const struct command run_command = {
	"run",
	"IN.safetensors OUT.safetensors",
	"Run a layer on the tensor `input`; with `expert_ids` (and `expert_weights`), only those experts",
	flags,
	run,
};
