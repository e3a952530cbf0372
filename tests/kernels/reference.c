#include "tests/kernels/reference.h"

#include "tests/kernels/allocate.h"
#include "tests/kernels/reference_math.h"

/* ---- Activations ---- */

/* Unlike fmin(), this keeps a NaN. */
static double cap(double x, double limit)
{
	return x > limit ? limit : x;
}

static double clamp(double x, double limit)
{
	return -cap(-cap(x, limit), limit);
}

static double silu(double x)
{
	return x * sigmoid(x);
}

static double gelu(double x)
{
	return x / 2 * (1 + erf(x / sqrt(2)));
}

static double gelu_tanh(double x)
{
	return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
}

static double relu(double x)
{
	return x < 0 ? 0 : x;
}

static double soft_clamp(double x, double limit)
{
	return isinf(limit) ? x : limit * tanh(x / limit);
}

static double activate(const struct activation *activation, double g, double u)
{
	double limit = activation->limit;

	switch (activation->kind) {
	case ACTIVATION_SWIGLU:
		g = cap(g, limit);
		return g * sigmoid(activation->alpha * g) * (clamp(u, limit) + activation->beta);
	case ACTIVATION_SWIGLU_STEP:
		return cap(silu(g), limit) * clamp(u, limit);
	case ACTIVATION_SITU:
		return soft_clamp(g, activation->alpha) * sigmoid(g) * soft_clamp(u, limit);
	case ACTIVATION_GEGLU:
		return gelu(g) * u;
	case ACTIVATION_GEGLU_TANH:
		return gelu_tanh(g) * u;
	case ACTIVATION_GELU:
		return gelu(u);
	case ACTIVATION_GELU_TANH:
		return gelu_tanh(u);
	case ACTIVATION_SILU:
		return silu(u);
	case ACTIVATION_RELU:
		return relu(u);
	case ACTIVATION_RELU_SQUARED:
		return relu(u) * relu(u);
	case ACTIVATION_IDENTITY:
		return u;
	}
	abort();
}

/* ---- One expert ---- */

/* A row's call on an expert. */
struct visit {
	size_t row;
	double input_weight, output_weight;
};

/* An expert and all its visitors. */
struct job {
	const struct layer_desc *layer;
	const struct reference_batch *batch;
	const struct experts *experts;
	uint32_t index;
	const struct visit *visits;
	size_t n;
};

/* Returns NULL if the visitor's adapter leaves `stack`, one of the job's three, alone. */
static const struct update *find_update(const struct job *job, size_t visit, const struct matrices *stack)
{
	const struct adapter_desc *adapter = job->batch->adapters ? job->batch->adapters[job->visits[visit].row] : NULL;

	if (!adapter)
		return NULL;

	const struct expert_updates *updates =
		job->experts == &job->layer->shared ? &adapter->shared : &adapter->routed;
	const struct update *update = stack == &job->experts->gate ? &updates->gate
				      : stack == &job->experts->up ? &updates->up
								   : &updates->down;

	return update->rank && update->factor[job->index] != 0 ? update : NULL;
}

/* To one row. */
static int add_update(const struct update *update, uint32_t index, const double *in, double *out, struct error *err)
{
	double low[ADAPTER_MAX_RANK], *delta = allocate(update->b.rows, sizeof *delta);

	int r = reference_multiply(&update->a, index, in, 1, 0, low, err);
	if (r == 0)
		r = reference_multiply(&update->b, index, low, 1, 0, delta, err);
	for (size_t i = 0; i < update->b.rows; i++)
		out[i] += update->factor[index] * delta[i];
	free(delta);
	return r;
}

static int project(const struct job *job, const struct matrices *stack, const float *biases, const double *in,
		   double *out, struct error *err)
{
	int r = reference_multiply(stack, job->index, in, job->n, job->batch->lean, out, err);

	reference_add_bias(biases, job->index, out, job->n, stack->rows);
	for (size_t i = 0; i < job->n && r == 0; i++) {
		const struct update *update = find_update(job, i, stack);

		if (update)
			r = add_update(update, job->index, in + i * stack->cols, out + i * stack->rows, err);
	}
	return r;
}

static int add_expert(const struct job *job, const double *x, double *y, struct error *err)
{
	const struct experts *experts = job->experts;
	const struct activation shared = layer_shared_activation(job->layer);
	const struct activation *activation = experts == &job->layer->shared ? &shared : &job->layer->activation;
	size_t n = job->n, hidden = experts->up.cols, width = experts->width;
	double *rows = allocate(n * hidden, sizeof *rows);
	double *gate = allocate(n * width, sizeof *gate), *up = allocate(n * width, sizeof *up);

	for (size_t i = 0; i < n; i++)
		for (size_t h = 0; h < hidden; h++)
			rows[i * hidden + h] = job->visits[i].input_weight * x[job->visits[i].row * hidden + h];

	int r = project(job, &experts->up, experts->up_bias, rows, up, err);
	if (r == 0 && activation_is_gated(activation->kind))
		r = project(job, &experts->gate, experts->gate_bias, rows, gate, err);
	for (size_t i = 0; i < n * width; i++)
		up[i] = activate(activation, gate[i], up[i]);
	if (r == 0)
		r = project(job, &experts->down, experts->down_bias, up, rows, err);

	for (size_t i = 0; i < n; i++)
		for (size_t h = 0; h < hidden; h++)
			y[job->visits[i].row * hidden + h] += job->visits[i].output_weight * rows[i * hidden + h];
	free(up);
	free(gate);
	free(rows);
	return r;
}

/* ---- The operations ---- */

/* The slots of every row. */
struct slots {
	uint32_t top_k;
	const int32_t *ids;
	const double *weights;
};

static void add_identities(const struct layer_desc *layer, size_t rows, struct slots slots, const double *x, double *y)
{
	for (size_t slot = 0; slot < rows * slots.top_k; slot++) {
		const size_t first = slot / slots.top_k * layer->hidden;
		const int64_t id = slots.ids[slot];

		for (size_t h = 0; id >= layer->routed.count && id < layer_experts(layer) && h < layer->hidden; h++)
			y[first + h] += (slots.weights ? slots.weights[slot] : 1) * x[first + h];
	}
}

static int sum_routed(const struct layer_desc *layer, const struct reference_batch *batch, struct slots slots,
		      const double *x, double *y, struct error *err)
{
	struct visit *visits = allocate(batch->rows * slots.top_k, sizeof *visits);
	int r = 0;

	memset(y, 0, batch->rows * layer_expert_hidden(layer) * sizeof *y);
	for (uint32_t expert = 0; expert < layer->routed.count && r == 0; expert++) {
		struct job job = { layer, batch, &layer->routed, expert, visits };

		for (size_t slot = 0; slot < batch->rows * slots.top_k; slot++) {
			if (slots.ids[slot] != (int32_t)expert)
				continue;

			double weight = slots.weights ? slots.weights[slot] : 1;

			visits[job.n++] = (struct visit){ slot / slots.top_k, layer->weigh_inputs ? weight : 1,
							  layer->weigh_inputs ? 1 : weight };
		}
		if (job.n)
			r = add_expert(&job, x, y, err);
	}
	add_identities(layer, batch->rows, slots, x, y);
	free(visits);
	return r;
}

int reference_batch_experts(const struct layer_desc *layer, const struct reference_batch *batch, uint32_t top_k,
			    const int32_t *ids, const double *weights, double *y, struct error *err)
{
	double *x = reference_widen(batch->x, batch->rows * layer_expert_hidden(layer));
	int r = sum_routed(layer, batch, (struct slots){ top_k, ids, weights }, x, y, err);

	free(x);
	return r;
}

static int sum_latent(const struct layer_desc *layer, const struct reference_batch *batch, struct slots slots,
		      const double *x, double *y, struct error *err)
{
	double *in = allocate(batch->rows * layer->latent, sizeof *in);
	double *out = allocate(batch->rows * layer->latent, sizeof *out);

	int r = reference_multiply(&layer->to_latent, 0, x, batch->rows, batch->lean, in, err);
	if (r == 0)
		r = sum_routed(layer, batch, slots, in, out, err);
	reference_normalize(layer, layer->routed.post_norm, out, batch->rows);
	if (r == 0)
		r = reference_multiply(&layer->from_latent, 0, out, batch->rows, batch->lean, y, err);
	free(out);
	free(in);
	return r;
}

static int run_routed(const struct layer_desc *layer, const struct reference_batch *batch, struct slots slots,
		      double *y, struct error *err)
{
	double *x = reference_widen(batch->x, batch->rows * layer->hidden);

	reference_normalize(layer, layer->routed.pre_norm, x, batch->rows);

	int r = (layer->latent ? sum_latent : sum_routed)(layer, batch, slots, x, y, err);

	if (!layer->latent)
		reference_normalize(layer, layer->routed.post_norm, y, batch->rows);
	free(x);
	return r;
}

static double shared_weight(const struct layer_desc *layer, const double *x)
{
	double logit = 0;

	if (!layer->shared_gate)
		return 1;
	for (size_t h = 0; h < layer->hidden; h++)
		logit += layer->shared_gate[h] * x[h];
	return sigmoid(logit);
}

static int add_shared(const struct layer_desc *layer, const struct reference_batch *batch, double *y, struct error *err)
{
	size_t rows = batch->rows, values = rows * layer->hidden;
	double *x = reference_widen(batch->x, values), *out = allocate(values, sizeof *out);
	struct visit *visits = allocate(rows, sizeof *visits);

	for (size_t row = 0; row < rows; row++)
		visits[row] = (struct visit){ row, 1, shared_weight(layer, x + row * layer->hidden) };
	reference_normalize(layer, layer->shared.pre_norm, x, rows);

	int r = add_expert(&(struct job){ layer, batch, &layer->shared, 0, visits, rows }, x, out, err);

	reference_normalize(layer, layer->shared.post_norm, out, rows);
	for (size_t i = 0; i < values; i++)
		y[i] += out[i];
	free(visits);
	free(out);
	free(x);
	return r;
}

int reference_batch_layer(const struct layer_desc *layer, const struct reference_batch *batch, double *y,
			  const struct reference_routing *routing, struct error *err)
{
	uint32_t top_k = layer->router.top_k;
	struct reference_routing own = {
		.ids = allocate(batch->rows * top_k, sizeof *own.ids),
		.weights = allocate(batch->rows * top_k, sizeof *own.weights),
	};

	if (!routing)
		routing = &own;

	int r = reference_batch_route(layer, batch, routing, err);
	if (r == 0)
		r = run_routed(layer, batch, (struct slots){ top_k, routing->ids, routing->weights }, y, err);
	if (r == 0 && layer->shared.count)
		r = add_shared(layer, batch, y, err);
	free(own.weights);
	free(own.ids);
	return r;
}

int reference_route(const struct layer_desc *layer, const float *x, size_t rows, const struct reference_routing *out,
		    struct error *err)
{
	return reference_batch_route(layer, &(struct reference_batch){ x, rows }, out, err);
}

int reference_experts(const struct layer_desc *layer, const float *x, size_t rows, uint32_t top_k, const int32_t *ids,
		      const double *weights, double *y, struct error *err)
{
	return reference_batch_experts(layer, &(struct reference_batch){ x, rows }, top_k, ids, weights, y, err);
}

int reference_layer(const struct layer_desc *layer, const float *x, size_t rows, double *y,
		    const struct reference_routing *routing, struct error *err)
{
	return reference_batch_layer(layer, &(struct reference_batch){ x, rows }, y, routing, err);
}

double reference_error(const float *got, const double *want, size_t n)
{
	double difference = 0, norm = 0;

	for (size_t i = 0; i < n; i++) {
		difference += (got[i] - want[i]) * (got[i] - want[i]);
		norm += want[i] * want[i];
	}

	double error = difference == 0 ? 0 : sqrt(difference / norm);

	return isnan(error) ? INFINITY : error;
}
