/* A GPU has several ways to run a layer. This is how they are tried, and how the trials decide which of them serve. */
#pragma once

#include "kernels/layer.h"

enum tactic {
	TACTIC_MMA_SYNC, /* every GPU runs it, and it serves until another has proved better */
	TACTIC_MMA_PDL,	 /* the same kernels; from here on, launches are chained */
	TACTIC_WGMMA,
	TACTIC_FUSED,
	TACTIC_COUNT,
};

extern const char *const tactic_names[TACTIC_COUNT];

/* Gives a bit for each tactic that is meant by a tactic's name, "auto" or "all"; or 0. */
unsigned tactics_named(const char *name);

/* Batches fall into ranges of up to 2, 16, 64, 256, 1024 and 4096 tokens, and a last one for more. */
#define TACTIC_RANGES 7

uint32_t tactic_range_of(uint64_t tokens);

/* The size at which a range is timed, or 0 if no batch reaches it. */
uint32_t tactic_range_tokens(uint32_t range, uint32_t max_rows);

struct tactic_choice {
	enum tactic of_range[TACTIC_RANGES];
};

struct tactic_choice tactic_everywhere(enum tactic tactic);

enum verdict {
	VERDICT_UNTRIED,
	VERDICT_PASSED,
	VERDICT_WRONG,
	VERDICT_FAULTED,
	VERDICT_HUNG,
	VERDICT_COUNT,
};

extern const char *const verdict_names[VERDICT_COUNT];

struct trial {
	enum verdict verdict;
	float us[TACTIC_RANGES]; /* 0 for a range that was not timed */
	uint64_t bits;		 /* a hash of its output, which is the same in every batch */
	char reason[256];	 /* unless it passed */
};

/* The fastest in each range, among tactics that have passed and agree in every bit. Those are the bits of `in_use`,
 * unless that is TACTIC_COUNT or has not passed. TACTIC_MMA_SYNC must have passed. */
struct tactic_choice tactics_choose(const struct trial trials[TACTIC_COUNT], enum tactic in_use);

struct trial_order {
	uint32_t ordinal, max_rows; /* as in struct backend_options */
	uint64_t kind;		    /* that the layer must have; see struct backend_need */
	unsigned tactics;	    /* a bit for each */
};

/* This callback is told of each tactic twice: as it starts, with VERDICT_UNTRIED, and then with its verdict. */
typedef void trial_report(void *context, enum tactic tactic, const struct trial *trial);

/* Loads the layer on the GPU and on the CPU, and tries the tactics in order. It stops after the first that does not
 * pass, which may have damaged anything. One may also crash or hang, so this belongs in a process of its own. */
int cuda_trials_run(const struct trial_order *order, const struct layer_desc *desc, trial_report *report, void *context,
		    struct error *err);
