/* The host's side of report.h: it launches the two kernels around a batch, and reads what they leave. */
#pragma once

#include "kernels/cuda/batch.h"
#include "kernels/cuda/launcher.h"
#include "kernels/cuda/report.h"

struct reporter {
	CUmodule module;
	CUfunction start, report;
	struct memory page, state;
	uint32_t taken; /* The ring has been read up to here. */

	/* These hold the record that was taken last. */
	int32_t ids[LAUNCHER_RECORD_SLOTS];
	uint32_t scored[LAUNCHER_RECORD_SLOTS / HEALTH_CHUNK_ROWS];
	double squared_logsumexp[LAUNCHER_RECORD_SLOTS / HEALTH_CHUNK_ROWS];
	float probability[LAYER_MAX_EXPERTS];
};

/* *reporter starts zeroed, and needs reporter_close() even if this fails. It waits for `stream`. */
int reporter_open(struct reporter *reporter, CUstream stream, struct error *err);
void reporter_close(const struct reporter *reporter);

int reporter_start_batch(const struct reporter *reporter, CUstream stream, struct error *err);

/* The batch has the call's rows from `first_row` on, and its pinned scratch memory is really on the GPU. */
int reporter_end_batch(const struct reporter *reporter, const struct cuda_batch *b, const struct launcher_call *call,
		       uint32_t first_row, struct error *err);

/* Returns a number that changes with each batch that has run. */
uint32_t reporter_position(const struct reporter *reporter);

bool reporter_take_record(struct reporter *reporter, struct launcher_record *ret);
bool reporter_take_bad_id(const struct reporter *reporter, struct launcher_bad_id *ret);
