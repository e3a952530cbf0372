/* A tactic is one of a GPU's several ways to run a layer. Each is tried, and the trials decide which of them serve. */
#pragma once

#include "kernels/layer.h"

enum tactic {
	TACTIC_MMA_SYNC, /* The default, which every GPU runs. It serves until another has proved better. */
	TACTIC_MMA_PDL,	 /* The same kernels, with chained launches. The tactics below chain theirs too. */
	TACTIC_WGMMA,
	TACTIC_FUSED,
	TACTIC_COUNT,
};

extern const char *const tactic_names[TACTIC_COUNT];

/* Returns a bit for each tactic that `name` selects, which is a tactic's name, "auto" or "all". Any other name gives
 * 0. */
unsigned tactics_named(const char *name);

/* Batches fall into ranges of up to 2, 16, 64, 256, 1024 and 4096 tokens, and a last one for more. */
#define TACTIC_RANGES 7

uint32_t tactic_range_of(uint64_t tokens);

/* Returns the batch size at which a range is timed, or 0 if no batch of up to max_rows reaches that range. */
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
	float us[TACTIC_RANGES]; /* Microseconds that a batch took in each range; 0 for a range that was not timed. */
	uint64_t bits;		 /* Hash of the tactic's output, which is the same at every batch size. */
	char reason[256];	 /* Why the tactic failed, if it did. */
};

/* Chooses the fastest tactic for each range, among tactics that have passed and whose outputs agree in every bit. They
 * must also agree with `in_use`, unless that is TACTIC_COUNT or has not passed. TACTIC_MMA_SYNC must have passed. */
struct tactic_choice tactics_choose(const struct trial trials[TACTIC_COUNT], enum tactic in_use);

struct trial_order {
	uint32_t ordinal, max_rows; /* The GPU's number, and the most rows in a batch. */
	uint64_t kind;		    /* The kind that the layer must turn out to have; see struct backend_need. */
	unsigned tactics;	    /* A bit for each tactic to try. */
};

/* This callback is told of each tactic twice: as it starts, with VERDICT_UNTRIED, and then with its verdict. */
typedef void trial_report(void *context, enum tactic tactic, const struct trial *trial);

/* Loads the layer on the GPU and on the CPU, and tries the tactics in order. It stops after the first that does not
 * pass, which may have damaged anything. A tactic may also crash or hang, so this belongs in a process of its own. */
int cuda_trials_run(const struct trial_order *order, const struct layer_desc *desc, trial_report *report, void *context,
		    struct error *err);
