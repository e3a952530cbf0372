/* Compares what a back end did with the reference, and with what it did in another batch. */
#include <math.h>

#include "common/util.h"
#include "tests/kernels/allocate.h"
#include "tests/kernels/fixture.h"
#include "tests/kernels/reference.h"
#include "tests/kernels/reference_math.h"

/* Routers work in F32 on every back end. */
#define ROUTER_TOLERANCE 1e-4
#define NEAR_TIE 1e-5

/* A back end whose intermediates are this good must be held to the bare tolerance in a fair share of the rows. */
#define PRECISE_DOUBT 1e-5
#define STRICT_ROWS_ONE_IN 3

/* ---- What the reference makes of a request ---- */

struct answer {
	struct reference_batch batch;
	struct reference_routing routing;
	double *y;
	double *slack; /* [rows]: what a row of y may be off by, beyond the tolerance. Infinite if it has no one answer
			*/
};

static struct reference_batch copy_batch(const struct request *request)
{
	const struct request_options *options = &request->options;
	int64_t *token_ids = allocate(options->rows, sizeof *token_ids);
	const struct adapter_desc **adapters = allocate(options->rows, sizeof(void *));

	for (uint32_t row = 0; row < request->token_ids.rows; row++)
		token_ids[row] = tensor_id(&request->token_ids, row, 0);
	for (uint32_t row = 0; row < options->rows && options->n_adapters; row++)
		adapters[row] = options->adapters[row % options->n_adapters].desc;
	return (struct reference_batch){ request->input, options->rows, token_ids, adapters };
}

static void copy_given_routing(const struct request *request, const struct reference_routing *routing)
{
	uint32_t top_k = request->options.top_k;
	float *weights = tensor_floats(&request->weights), *logits = tensor_floats(&request->given_logits);

	for (size_t slot = 0; slot < (size_t)request->options.rows * top_k; slot++) {
		int64_t id = tensor_id(&request->ids, slot / top_k, slot % top_k);

		routing->ids[slot] = (int32_t)MIN(MAX(id, INT32_MIN), INT32_MAX);
		routing->weights[slot] = request->options.no_weights ? 1 : weights[slot];
	}
	for (size_t i = 0; i < (size_t)request->given_logits.rows * request->given_logits.cols; i++)
		routing->logits[i] = logits[i];
	free(logits);
	free(weights);
}

/* Leaves y to compute_y(). */
static struct answer answer_create(const struct layer_desc *desc, const struct request *request)
{
	size_t rows = request->options.rows, slots = rows * request->options.top_k;
	struct answer answer = {
		.batch = copy_batch(request),
		.routing.ids = allocate(slots, sizeof(int32_t)),
		.routing.weights = allocate(slots, sizeof(double)),
		.routing.logits = allocate(rows * layer_experts(desc), sizeof(double)),
		.routing.margins = allocate(rows, sizeof(double)),
		.y = allocate(rows * request->y.cols, sizeof(double)),
		.slack = allocate(rows, sizeof(double)),
	};
	struct error err;

	if (request->options.op == OP_EXPERTS)
		copy_given_routing(request, &answer.routing);
	else
		expect(reference_batch_route(desc, &answer.batch, &answer.routing, &err) == 0, "%s", err.message);
	return answer;
}

static void answer_free(struct answer *answer)
{
	free(answer->slack);
	free(answer->y);
	free(answer->routing.margins);
	free(answer->routing.logits);
	free(answer->routing.weights);
	free(answer->routing.ids);
	free((void *)answer->batch.adapters);
	free((void *)answer->batch.token_ids);
}

static void compute_y(const struct layer_desc *desc, const struct request *request, const struct answer *answer,
		      double lean, double *y)
{
	const struct reference_routing *routing = &answer->routing;
	struct reference_batch batch = answer->batch;
	struct error err;
	int r;

	batch.lean = lean;
	if (request->options.op == OP_EXPERTS)
		r = reference_batch_experts(desc, &batch, request->options.top_k, routing->ids, routing->weights, y,
					    &err);
	else
		r = reference_batch_layer(desc, &batch, y, NULL, &err);
	expect(r == 0, "%s", err.message);

	double most = request->y.view.dtype == DTYPE_F8_E4M3 ? E4M3_MAX * request->y.view.scale : INFINITY;

	for (size_t i = 0; i < batch.rows * request->y.cols; i++)
		y[i] = fabs(y[i]) > most ? copysign(most, y[i]) : y[i];
}

static double length(const double *values, size_t n)
{
	double sum = 0;

	for (size_t i = 0; i < n; i++)
		sum += values[i] * values[i];
	return sqrt(sum);
}

static double distance(const double *a, const double *b, size_t n)
{
	double sum = 0;

	for (size_t i = 0; i < n; i++)
		sum += (a[i] - b[i]) * (a[i] - b[i]);
	return sqrt(sum);
}

static bool stack_rounds(const struct matrices *stack, uint32_t count)
{
	for (uint32_t i = 0; i < count; i++)
		if (matrix_quantization(stack, i)->rounding.kind != ROUNDING_NONE)
			return true;
	return false;
}

static bool experts_round(const struct experts *e)
{
	return stack_rounds(&e->gate, e->count) || stack_rounds(&e->up, e->count) || stack_rounds(&e->down, e->count);
}

static bool layer_rounds(const struct layer_desc *desc)
{
	return experts_round(&desc->routed) || experts_round(&desc->shared) || stack_rounds(&desc->to_latent, 1) ||
	       stack_rounds(&desc->from_latent, 1);
}

/* Gives each row as much slack as its own doubtful roundings can move it: none, if it has none. */
static void allow_for_boundaries(const struct layer_desc *desc, const struct request *request, struct answer *answer)
{
	size_t rows = request->options.rows, cols = request->y.cols, strict = 0;
	double *other = allocate(rows * cols, sizeof *other);

	for (int side = -1; side <= 1; side += 2) {
		compute_y(desc, request, answer, side * target.doubt, other);
		for (size_t row = 0; row < rows; row++)
			answer->slack[row] += distance(other + row * cols, answer->y + row * cols, cols);
	}
	for (size_t row = 0; row < rows; row++)
		strict += answer->slack[row] <= target.tolerance * length(answer->y + row * cols, cols);
	expect(target.doubt > PRECISE_DOUBT || strict >= rows / STRICT_ROWS_ONE_IN,
	       "the test proves little: only %zu of %zu rows are clear of rounding boundaries", strict, rows);
	free(other);
}

/* ---- Comparison with the reference ---- */

static double rounding_error(enum dtype dtype)
{
	return dtype == DTYPE_F8_E4M3 ? 0x1p-4 : dtype == DTYPE_BF16 ? 0x1p-8 : dtype == DTYPE_F16 ? 0x1p-11 : 0;
}

/* Row by row, so that one wrong row cannot hide among many. A row whose terms happen to cancel is measured against the
 * typical row instead of itself. `slack` may be NULL. */
static void check_rows(const char *name, const float *values, const double *want, size_t rows, size_t cols,
		       double tolerance, const double *slack)
{
	double typical = length(want, rows * cols) / sqrt((double)rows), *got = reference_widen(values, rows * cols);

	for (size_t row = 0; row < rows; row++) {
		double size = fmax(length(want + row * cols, cols), typical);
		double error = distance(got + row * cols, want + row * cols, cols);
		double allowed = tolerance * size + (slack ? slack[row] : 0);

		expect(error <= allowed || (slack && isinf(slack[row])), "row %zu of %s is off by %g, over %g", row,
		       name, error / size, allowed / size);
	}
	free(got);
}

static void check_tensor(const char *name, const struct tensor *tensor, const double *want, double tolerance,
			 const double *slack)
{
	if (tensor->view.dtype == DTYPE_NONE)
		return;

	float *got = tensor_floats(tensor);

	check_rows(name, got, want, tensor->rows, tensor->cols, tolerance + rounding_error(tensor->view.dtype), slack);
	free(got);
}

/* Excuses the other outputs of a row that has a bad token, or that decided a near tie the other way. */
static void check_ids(const struct request *request, struct answer *answer)
{
	size_t top_k = request->options.top_k;
	bool routed = request->options.op != OP_EXPERTS;

	for (size_t slot = 0; slot < request->options.rows * top_k; slot++) {
		size_t row = slot / top_k;
		int32_t got = request->used_ids[slot], want = answer->routing.ids[slot];

		expect(got == want || (routed && answer->routing.margins[row] < NEAR_TIE),
		       "row %zu used expert %d, not %d", row, got, want);
		if (!routed)
			continue;
		if (got != want || want == EXPERT_BAD_TOKEN)
			answer->slack[row] = INFINITY;
		expect(want == EXPERT_BAD_TOKEN || request->options.no_ids ||
			       tensor_id(&request->ids, row, slot % top_k) == got,
		       "slot %zu: ids and used_ids differ", slot);
	}
}

void request_check(const struct fixture *fixture, const struct request *request)
{
	const struct layer_desc *desc = fixture->desc;
	enum op op = request->options.op;
	struct answer answer = answer_create(desc, request);

	check_ids(request, &answer);
	if (op != OP_EXPERTS)
		check_tensor("weights", &request->weights, answer.routing.weights, ROUTER_TOLERANCE, answer.slack);
	expect((op != OP_EXPERTS && request->options.want_logits) == (request->logits != NULL),
	       "logits are not as asked for");
	if (request->logits)
		check_rows("logits", request->logits, answer.routing.logits, request->options.rows, layer_experts(desc),
			   ROUTER_TOLERANCE, NULL);
	if (op != OP_ROUTE) {
		compute_y(desc, request, &answer, 0, answer.y);
		if (layer_rounds(desc))
			allow_for_boundaries(desc, request, &answer);
		check_tensor("y", &request->y, answer.y, target.tolerance, answer.slack);
	}

	tensor_check_gaps(&request->x, "x");
	tensor_check_gaps(&request->y, "y");
	tensor_check_gaps(&request->ids, "ids");
	tensor_check_gaps(&request->weights, "weights");
	answer_free(&answer);
}

void request_check_health(const struct fixture *fixture, const struct request *request)
{
	const struct layer_desc *desc = fixture->desc;
	const struct router_health *got = &request->health;
	struct reference_health want = { .probability = allocate(layer_experts(desc), sizeof *want.probability) };
	struct answer answer = answer_create(desc, request);
	size_t rows = request->options.op == OP_EXPERTS ? request->given_logits.rows : request->options.rows;

	for (uint32_t row = 0; row < rows; row++) {
		uint32_t before = want.rows;

		reference_add_health(desc, answer.routing.logits + (size_t)row * layer_experts(desc), 1, &want);
		expect(health_is_of_row(got, row) == (want.rows > before), "the health is wrong about row %u", row);
	}
	expect(got->rows == want.rows, "the health counts %u rows, not %u", got->rows, want.rows);

	/* A logsumexp near 0 is no more exact than one near 1. */
	expect(fabs(got->squared_logsumexp - want.squared_logsumexp) <=
		       ROUTER_TOLERANCE * fmax(want.squared_logsumexp, want.rows),
	       "the squared logsumexp is %g, not %g", got->squared_logsumexp, want.squared_logsumexp);
	if (want.rows)
		check_rows("the probabilities", got->probability, want.probability, 1, layer_experts(desc),
			   ROUTER_TOLERANCE, NULL);
	answer_free(&answer);
	free(want.probability);
}

void request_check_values(const struct fixture *fixture, const struct request *request, double floor)
{
	struct answer answer = answer_create(fixture->desc, request);
	size_t cols = request->y.cols;
	float *y = tensor_floats(&request->y);

	compute_y(fixture->desc, request, &answer, 0, answer.y);
	for (size_t row = 0; row < request->options.rows; row++) {
		const double *want = answer.y + row * cols;
		const float *got = y + row * cols;
		double largest = 0;

		for (size_t i = 0; i < cols; i++)
			largest = fmax(largest, fabs(want[i]));
		for (size_t i = 0; i < cols; i++)
			expect(fabs(got[i] - want[i]) <= target.tolerance * fabs(want[i]) + floor * largest,
			       "y[%zu][%zu] is %.9g, not %.9g", row, i, got[i], want[i]);
	}
	free(y);
	answer_free(&answer);
}

void check_batch(struct fixture *fixture, const struct request_options *options, size_t n)
{
	struct request *requests = allocate(n, sizeof *requests);

	for (size_t i = 0; i < n; i++)
		requests[i] = request_create(fixture, options[i]);
	run_requests(fixture, requests, n);
	for (size_t i = 0; i < n; i++) {
		request_check(fixture, &requests[i]);
		request_free(fixture, &requests[i]);
	}
	free(requests);
}

void check_all_operations(struct layer_desc *desc, uint32_t rows)
{
	const struct request_options batch[] = {
		{ OP_LAYER, rows, .want_logits = true },
		{ OP_EXPERTS, rows },
		{ OP_ROUTE, rows },
	};
	struct fixture fixture = fixture_open(desc, ARRAY_SIZE(batch) * rows, 0);

	check_batch(&fixture, batch, ARRAY_SIZE(batch));
	fixture_close(&fixture);
}

/* ---- Comparison with other batches ---- */

static const float strange_values[] = { NAN, 1e4f, INFINITY, -3e38f, 1e-42f, 0 };

/* With three slots a row and four experts, these and their sum reach every kind of tile. */
static const uint32_t chunks[] = { 1, 2, 3, 7, 17, 40 };

/* The ordinary rows in reverse, with the strange ones spread among them. */
static void run_shuffled(struct fixture *fixture, const struct request *ordinary, const struct request *strange)
{
	struct segment segments[INVARIANCE_ROWS];
	uint32_t every = ordinary->options.rows / strange->options.rows;
	size_t n = 0;

	for (uint32_t row = ordinary->options.rows; row-- > 0;) {
		segments[n++] = request_segment(ordinary, row, 1);
		if (row % every == 0 && row / every < strange->options.rows)
			segments[n++] = request_segment(strange, row / every, 1);
	}
	run_segments(fixture, segments, n);
}

void check_invariance(struct fixture *fixture, struct request_options options)
{
	options.rows = ARRAY_SIZE(strange_values);

	struct request strange = request_create(fixture, options);

	for (uint32_t row = 0; row < options.rows; row++)
		tensor_fill_row(&strange.x, row, strange_values[row]);
	options.rows = 0;
	for (size_t i = 0; i < ARRAY_SIZE(chunks); i++)
		options.rows += chunks[i];

	struct request ordinary = request_create(fixture, options);

	run_requests(fixture, &ordinary, 1);
	request_check(fixture, &ordinary);
	run_requests(fixture, &strange, 1);

	struct outputs whole = request_take_outputs(&ordinary), strange_alone = request_take_outputs(&strange);

	for (uint32_t i = 0, row = 0; i < ARRAY_SIZE(chunks); row += chunks[i++]) {
		struct segment chunk = request_segment(&ordinary, row, chunks[i]);

		run_segments(fixture, &chunk, 1);
	}
	request_expect_outputs(&ordinary, whole, "in smaller batches");

	run_shuffled(fixture, &ordinary, &strange);
	request_expect_outputs(&ordinary, whole, "in reverse and beside NaN");
	request_expect_outputs(&strange, strange_alone, "of strange rows, beside ordinary ones");

	free(strange_alone.bytes);
	free(whole.bytes);
	request_free(fixture, &ordinary);
	request_free(fixture, &strange);
}

void check_layer_invariance(struct layer_desc *desc)
{
	struct fixture fixture = fixture_open(desc, INVARIANCE_ROWS, 0);

	check_invariance(&fixture, (struct request_options){ OP_LAYER, .x = DTYPE_BF16 });
	check_batch(&fixture, &(struct request_options){ OP_EXPERTS, 12, .x = DTYPE_BF16 }, 1);
	fixture_close(&fixture);
}
