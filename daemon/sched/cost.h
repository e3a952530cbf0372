/* Estimates what a batch will cost. Its shape gives the work; how long work takes is learned from the batches that have
 * run. */
#pragma once

#include <stdint.h>

struct cost_shape {
	uint32_t experts, top_k;
	uint32_t knee;	  /* Rows at which an expert takes as long to compute as to read its weights. */
	double slot_flop; /* FLOP for one row in one expert. */
};

/* Returns the work of a batch, in units of reading one expert's weights. It is the number of experts that uniform
 * routing of the slots would touch, plus the arithmetic. */
double cost_work(const struct cost_shape *shape, double slots);

/* The model is a least-squares line through the recent batches of one model on one device. It starts zeroed, and then
 * estimates every batch at 0. */
struct cost_model {
	/* Fixed cost of a batch: launches, wake-ups, dense weights, and a GPU's switches between processes. */
	double overhead_ns;
	double ns_per_work;
	double weight, work, time, work_work, work_time; /* Sums for the fit, in which older batches fade. */
};

void cost_learn(struct cost_model *model, double work, double ns);

static inline double cost_ns(const struct cost_model *model, double work)
{
	return model->overhead_ns + model->ns_per_work * work;
}
