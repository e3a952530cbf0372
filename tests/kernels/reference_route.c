#include "tests/kernels/allocate.h"
#include "tests/kernels/reference.h"
#include "tests/kernels/reference_math.h"

static void note_gap(double *margin, double a, double b)
{
	*margin = fmin(*margin, a == b ? 0 : fabs(a - b) / fmax(fabs(a), fabs(b)));
}

/* Returns the first of the highest values that are not taken, or n if all are. */
static size_t best_left(const double *values, const bool *taken, size_t n)
{
	size_t best = n;

	for (size_t i = 0; i < n; i++)
		if (!taken[i] && (best == n || values[i] > values[best]))
			best = i;
	return best;
}

/* Takes the best value, and notes by how much it won. */
static size_t take_best(const double *values, bool *taken, size_t n, double *margin)
{
	size_t best = best_left(values, taken, n);

	taken[best] = true;

	size_t next = best_left(values, taken, n);

	if (margin && next < n)
		note_gap(margin, values[best], values[next]);
	return best;
}

/* Marks the experts of losing groups as taken. */
static void exclude_groups(const struct router *router, const double *ranks, size_t n, bool *taken, double *margin)
{
	size_t size = n / router->n_groups;
	double *merits = allocate(router->n_groups, sizeof *merits);
	bool *chosen = allocate(router->n_groups, sizeof *chosen);

	for (size_t group = 0; group < router->n_groups; group++)
		for (uint32_t i = 0; i < router->group_leaders; i++)
			merits[group] +=
				ranks[group * size + take_best(ranks + group * size, taken + group * size, size, NULL)];
	for (uint32_t i = 1; i <= router->top_groups; i++)
		take_best(merits, chosen, router->n_groups, i == router->top_groups ? margin : NULL);
	for (size_t group = 0; group < router->n_groups; group++)
		memset(taken + group * size, !chosen[group], size);
	free(chosen);
	free(merits);
}

static double logsumexp(const double *logits, size_t n)
{
	double highest = -INFINITY, sum = 0;

	for (size_t i = 0; i < n; i++)
		highest = fmax(highest, logits[i]);
	for (size_t i = 0; i < n; i++)
		sum += exp(logits[i] - highest);
	return highest + log(sum);
}

static double softplus(double x)
{
	return fmax(x, 0) + log1p(exp(-fabs(x)));
}

/* A sparse mixer gets its softmax. */
static void score(enum router_score kind, const double *logits, size_t n, double *scores)
{
	double total = logsumexp(logits, n);

	for (size_t i = 0; i < n; i++)
		scores[i] = kind == ROUTER_SIGMOID	   ? sigmoid(logits[i])
			    : kind == ROUTER_SQRT_SOFTPLUS ? sqrt(softplus(logits[i]))
							   : exp(logits[i] - total);
}

/* One row on its way through a router. */
struct choice {
	const struct router *router;
	size_t n;
	const double *logits;
	double *scores; /* [n] */
	bool *taken;	/* [n] */
	int32_t *ids;	/* [top_k] */
	double margin;
};

static void choose_by_rank(struct choice *c)
{
	const struct router *router = c->router;
	double *ranks = allocate(c->n, sizeof *ranks);

	for (size_t i = 0; i < c->n; i++)
		ranks[i] = c->scores[i] + (router->select_bias ? router->select_bias[i] : 0);
	exclude_groups(router, ranks, c->n, c->taken, &c->margin);
	for (uint32_t k = 0; k < router->top_k; k++)
		c->ids[k] = (int32_t)take_best(ranks, c->taken, c->n, &c->margin);
	free(ranks);
}

/* Replaces the scores of the chosen. */
static void choose_by_mixing(struct choice *c)
{
	for (uint32_t k = 0; k < c->router->top_k; k++) {
		size_t best = take_best(c->logits, c->taken, c->n, &c->margin);
		double m = c->logits[best], sum = 1;

		for (size_t i = 0; i < c->n; i++) {
			double z = c->logits[i], reach = 2 * c->router->jitter * fmax(fabs(z), m);

			if (c->taken[i])
				continue;
			note_gap(&c->margin, m, z + reach);
			if (m - z <= reach)
				sum += exp(z - m);
		}
		c->ids[k] = (int32_t)best;
		c->scores[best] = 1 / sum;
	}
}

static void choose_by_token(struct choice *c, int64_t token)
{
	const struct router *router = c->router;
	bool known = token >= 0 && token < router->vocabulary;

	for (uint32_t k = 0; k < router->top_k; k++)
		c->ids[k] = known ? router->token_experts[token * router->top_k + k] : EXPERT_BAD_TOKEN;
}

static void weigh(const struct choice *c, double *weights)
{
	const struct router *router = c->router;
	double sum = router->renormalize_epsilon;

	memset(weights, 0, router->top_k * sizeof *weights);
	if (c->ids[0] == EXPERT_BAD_TOKEN)
		return;
	for (uint32_t k = 0; k < router->top_k; k++)
		sum += c->scores[c->ids[k]];
	for (uint32_t k = 0; k < router->top_k; k++)
		weights[k] = c->scores[c->ids[k]] / (router->renormalize ? sum : 1) * router->scale *
			     (router->expert_scale ? router->expert_scale[c->ids[k]] : 1);
}

static void route_row(const struct layer_desc *layer, const struct reference_batch *batch, size_t row,
		      const double *logits, const struct reference_routing *out)
{
	const struct router *router = &layer->router;
	size_t n = layer_experts(layer);
	struct choice choice = {
		.router = router,
		.n = n,
		.logits = logits + row * n,
		.scores = allocate(n, sizeof *choice.scores),
		.taken = allocate(n, sizeof *choice.taken),
		.ids = out->ids + row * router->top_k,
		.margin = INFINITY,
	};

	score(router->score, choice.logits, n, choice.scores);
	if (router->vocabulary)
		choose_by_token(&choice, batch->token_ids[row]);
	else if (router->score == ROUTER_SPARSE_MIXER)
		choose_by_mixing(&choice);
	else
		choose_by_rank(&choice);
	weigh(&choice, out->weights + row * router->top_k);
	if (out->margins)
		out->margins[row] = choice.margin;
	free(choice.taken);
	free(choice.scores);
}

int reference_batch_route(const struct layer_desc *layer, const struct reference_batch *batch,
			  const struct reference_routing *out, struct error *err)
{
	const struct router *router = &layer->router;
	size_t rows = batch->rows, n = layer_experts(layer);

	if (router->vocabulary && !batch->token_ids)
		return error_set(err, -EINVAL, "a hash-routed layer needs token ids");

	double *in = reference_widen(batch->x, rows * layer->hidden), *logits = allocate(rows * n, sizeof *logits);

	reference_normalize(layer, router->pre_norm, in, rows);

	int r = reference_multiply(&router->weight, 0, in, rows, 0, logits, err);

	reference_add_bias(router->logit_bias, 0, logits, rows, n);
	for (size_t row = 0; row < rows && r == 0; row++)
		route_row(layer, batch, row, logits, out);
	if (out->logits)
		memcpy(out->logits, logits, rows * n * sizeof *logits);
	free(logits);
	free(in);
	return r;
}

void reference_add_health(const struct layer_desc *layer, const double *logits, size_t rows,
			  struct reference_health *health)
{
	size_t n = layer_experts(layer);
	double *scores = allocate(n, sizeof *scores);

	for (const double *row = logits; row < logits + rows * n; row += n) {
		double total = logsumexp(row, n), sum = 0;

		score(layer->router.score, row, n, scores);
		for (size_t i = 0; i < n; i++)
			sum += scores[i];
		if (!isfinite(total) || !(sum > 0))
			continue;
		health->rows++;
		health->squared_logsumexp += total * total;
		for (size_t i = 0; i < n; i++)
			health->probability[i] += scores[i] / sum;
	}
	free(scores);
}
