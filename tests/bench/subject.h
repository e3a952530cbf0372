/* The thing measured: a synthetic checkpoint, served by a real daemon, and a client of it. */
#pragma once

#include <moe.h>
#include <stdbool.h>

#include "tests/support/daemon.h"

#define SUBJECT_MAX_ADAPTERS 8

struct subject_options {
	const char *shape, *format; /* These are as `moectl synth` knows them. A format in capitals makes a GGUF. */
	uint32_t max_rows;
	uint32_t n_adapters;	 /* of rank 16, in F32 as PEFT saves them */
	const char *activations; /* NULL stands for "exact". */
	uint32_t layers;	 /* 0 stands for 1. subject_run() runs the first. */
	bool direct;		 /* The daemon lends its weights. */
};

struct subject {
	char folder[256], checkpoint[272];
	struct test_daemon daemon;
	struct moe_client *client;
	struct moe_model *model;
	struct moe_buffer *buffer;
	const struct moe_layer_info *layer;
	struct moe_adapter_range ranges[SUBJECT_MAX_ADAPTERS]; /* adapter i, for row i */
	uint32_t n_ranges;				       /* that a run uses; 0 at first */

	/* In the buffer, each with room for max_rows dense rows. */
	uint32_t max_rows;
	uint16_t *x, *y; /* BF16 */
	int32_t *ids;
	uint64_t random;
};

/* Close the subject even if this fails. */
int subject_open(struct subject *subject, struct subject_options options, struct error *err);
void subject_close(struct subject *subject);

void subject_draw_tokens(struct subject *subject, uint32_t rows);

/* Runs the whole layer, and gives the time from submitting the request to having its reply. */
int subject_run(struct subject *subject, uint32_t rows, double *ret_seconds, struct error *err);
