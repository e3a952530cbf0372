#include "kernels/tactic.h"

#include <math.h>

#include "common/util.h"

/* A tactic must beat mma-sync by more than the noise of a trial. */
#define HANDICAP 1.02

const char *const tactic_names[TACTIC_COUNT] = { "mma-sync", "mma-pdl", "wgmma", "fused" };
const char *const verdict_names[VERDICT_COUNT] = { "untried", "passed", "wrong", "faulted", "hung" };

unsigned tactics_named(const char *name)
{
	const unsigned all = (1U << TACTIC_COUNT) - 1;

	for (enum tactic tactic = 0; tactic < TACTIC_COUNT; tactic++)
		if (strcmp(name, tactic_names[tactic]) == 0)
			return 1U << tactic;
	if (strcmp(name, "auto") == 0) /* The fused kernel's blocks wait for each other, so a user must ask for it. */
		return all & ~(1U << TACTIC_FUSED);
	return strcmp(name, "all") == 0 ? all : 0;
}

static uint32_t middle_of(uint32_t range)
{
	return range ? 2U << 2 * range : 1;
}

uint32_t tactic_range_of(uint64_t tokens)
{
	uint32_t range = 0;

	while (range + 1 < TACTIC_RANGES && tokens > 2 * (uint64_t)middle_of(range))
		range++;
	return range;
}

uint32_t tactic_range_tokens(uint32_t range, uint32_t max_rows)
{
	const uint32_t last = tactic_range_of(max_rows);

	if (range == last)
		return MIN(max_rows, middle_of(TACTIC_RANGES - 1));
	return range < last ? middle_of(range) : 0;
}

struct tactic_choice tactic_everywhere(enum tactic tactic)
{
	struct tactic_choice choice;

	for (uint32_t range = 0; range < TACTIC_RANGES; range++)
		choice.of_range[range] = tactic;
	return choice;
}

static double cost_of(const struct trial *trials, enum tactic tactic, uint32_t range)
{
	return trials[tactic].us[range] * (tactic == TACTIC_MMA_SYNC ? 1 : HANDICAP);
}

/* Chooses the fastest tactic for each range among those with the same output bits as `member`. Returns the sum of the
 * logarithms of their times, so that each range counts alike. */
static double choose_among_kin(const struct trial *trials, enum tactic member, struct tactic_choice *ret)
{
	double total = 0;

	for (uint32_t range = 0; range < TACTIC_RANGES; range++) {
		enum tactic best = member;

		if (trials[member].us[range] == 0) {
			ret->of_range[range] = range ? ret->of_range[range - 1] : member;
			continue;
		}
		for (enum tactic other = 0; other < TACTIC_COUNT; other++)
			if (trials[other].verdict == VERDICT_PASSED && trials[other].bits == trials[member].bits &&
			    cost_of(trials, other, range) < cost_of(trials, best, range))
				best = other;
		ret->of_range[range] = best;
		total += log(cost_of(trials, best, range));
	}
	return total;
}

struct tactic_choice tactics_choose(const struct trial trials[TACTIC_COUNT], enum tactic in_use)
{
	const bool bound = in_use < TACTIC_COUNT && trials[in_use].verdict == VERDICT_PASSED;
	struct tactic_choice best, choice;
	double least = choose_among_kin(trials, bound ? in_use : TACTIC_MMA_SYNC, &best);

	for (enum tactic tactic = 0; !bound && tactic < TACTIC_COUNT; tactic++) {
		if (trials[tactic].verdict != VERDICT_PASSED)
			continue;

		const double total = choose_among_kin(trials, tactic, &choice);
		if (total < least) {
			least = total;
			best = choice;
		}
	}
	return best;
}
