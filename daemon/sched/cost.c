#include "daemon/sched/cost.h"

#include <math.h>

#define FADING (1 - 1.0 / 64)

/* A batch whose thread was descheduled must not skew the fit, so its time counts as at most this many times its
 * estimate. */
#define MAX_SURPRISE 2

/* Batches of one size cannot tell overhead from work. So the fit gets an extra point, with no work and the overhead
 * found so far, that has ANCHOR_SHARE of the weight. The overhead is first guessed as a share of the first batch's
 * time. */
#define ANCHOR_SHARE 0.01
#define FIRST_OVERHEAD_SHARE 0.1

double cost_work(const struct cost_shape *shape, double slots)
{
	double missed_by_a_row = 1 - (double)shape->top_k / shape->experts;

	return shape->experts * (1 - pow(missed_by_a_row, slots / shape->top_k)) + slots / shape->knee;
}

void cost_learn(struct cost_model *model, double work, double ns)
{
	/* The fit minimises relative errors; otherwise long prefill batches would outweigh decoding. */
	double weight = 1 / ((work + 1) * (work + 1));

	if (model->weight == 0)
		model->overhead_ns = FIRST_OVERHEAD_SHARE * ns;
	else if (model->ns_per_work > 0)
		ns = fmin(ns, MAX_SURPRISE * cost_ns(model, work));
	model->weight = FADING * model->weight + weight;
	model->work = FADING * model->work + weight * work;
	model->time = FADING * model->time + weight * ns;
	model->work_work = FADING * model->work_work + weight * work * work;
	model->work_time = FADING * model->work_time + weight * work * ns;

	double n = (1 + ANCHOR_SHARE) * model->weight,
	       time = model->time + ANCHOR_SHARE * model->weight * model->overhead_ns;
	double spread = n * model->work_work - model->work * model->work;
	double slope = spread > 0 ? fmax((n * model->work_time - model->work * time) / spread, 0) : 0;

	model->overhead_ns = fmax((time - slope * model->work) / n, 0);
	model->ns_per_work =
		model->overhead_ns > 0 || model->work_work == 0 ? slope : model->work_time / model->work_work;
}
