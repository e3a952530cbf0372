/* A histogram counts values in fixed buckets. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define HISTOGRAM_MAX_BUCKETS 44

/* Bucket i holds the values above bounds[i - 1], up to and including bounds[i]. One more holds the rest. */
struct scale {
	const uint64_t *bounds;
	size_t n_bounds;
	double per_unit; /* Divisor that turns a value into the unit in which it is reported. */
};

extern const struct scale duration_scale; /* nanoseconds, reported as seconds */
extern const struct scale size_scale;

/* A histogram starts zeroed. */
struct histogram {
	uint64_t count, min, max;
	double sum;
	uint64_t buckets[HISTOGRAM_MAX_BUCKETS];
};

void histogram_observe(struct histogram *histogram, const struct scale *scale, uint64_t value);
void histogram_add(struct histogram *sum, const struct histogram *part);

/* Returns a quantile in the reported unit, interpolated within its bucket, or NaN if the histogram is empty. */
double histogram_quantile(const struct histogram *histogram, const struct scale *scale, double fraction);

/* Returns a bucket's upper bound in the reported unit. That of the last bucket is infinite. */
double scale_bound(const struct scale *scale, size_t bucket);
