#include "daemon/sched/path_choice.h"

#include <math.h>
#include <stdlib.h>

#include "common/util.h"

/* A window lasts long enough for clients to fall into step, and for the system to give each its turns on a core. */
#define MIN_WINDOW_NS (100 * NS_PER_MS)
#define MAX_WINDOW_NS (2 * NS_PER_S)
#define WINDOW_PASSES 2

/* A client's gain is the relative change in its rate. The cap bounds the wait for the next trial. */
#define MAX_GAIN 0.5
#define GAIN_TO_CHANGE 0.03
#define MAX_VOTERS 1024

/* Trials of the slower path are spaced so that they cost this share of the throughput. */
#define TRIAL_COST 0.02
#define WINDOWS_PER_TRIAL 2.5
#define MIN_WINDOWS_BETWEEN 8

void path_choice_init(struct path_choice *choice)
{
	*choice = (struct path_choice){ .windows_left = 1 };
	TAILQ_INIT(&choice->clients);
}

void path_client_add_call(struct path_client *client, const struct cost_shape *shape, double slots, double n_layers)
{
	client->work += cost_work(shape, slots);
	client->passes += 1 / n_layers;
}

struct window {
	double seconds;
	unsigned n_active;
	double passes;
	bool daemon_may_win;
};

static struct window sum_window(const struct path_choice *choice, uint64_t now)
{
	struct window window = { (double)(now - choice->window_start_ns) / NS_PER_S };
	const struct path_client *client;

	TAILQ_FOREACH (client, &choice->clients, link) {
		if (client->work == 0)
			continue;
		window.passes += client->passes;
		window.daemon_may_win |= ++window.n_active > 1 || client->has_fewer_threads;
	}
	return window;
}

static int compare_gains(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Returns the median gain of the clients that were active both before the trial and in it. Unlike a mean, that cannot
 * be set by one client of three. */
static double trial_gain(const struct path_choice *choice, const struct window *window)
{
	const struct path_client *client;
	double gains[MAX_VOTERS];
	size_t n = 0;

	TAILQ_FOREACH (client, &choice->clients, link) {
		const double rate = client->work / window->seconds, usual = client->usual_rate;

		if (rate > 0 && usual > 0 && n < MAX_VOTERS)
			gains[n++] = fmax(-MAX_GAIN, fmin(2 * (rate - usual) / (rate + usual), MAX_GAIN));
	}
	qsort(gains, n, sizeof *gains, compare_gains);
	return n ? (gains[(n - 1) / 2] + gains[n / 2]) / 2 : 0;
}

/* `memory` is the weight of the earlier windows. */
static void learn_rates(struct path_choice *choice, const struct window *window, double memory)
{
	struct path_client *client;

	TAILQ_FOREACH (client, &choice->clients, link) {
		const double rate = client->work / window->seconds, usual = client->usual_rate;

		client->usual_rate = rate > 0 && usual > 0 ? memory * usual + (1 - memory) * rate : rate;
	}
}

static void change_path(struct path_choice *choice)
{
	choice->merge = !choice->merge;
	choice->settling = true;
}

static void end_trial(struct path_choice *choice, const struct window *window)
{
	const double gain = trial_gain(choice, window);

	choice->on_trial = false;
	choice->windows_left = MIN_WINDOWS_BETWEEN;
	if (gain > GAIN_TO_CHANGE) {
		learn_rates(choice, window, 0);
	} else {
		choice->windows_left += (int)(fmax(-gain, 0) * WINDOWS_PER_TRIAL / TRIAL_COST);
		change_path(choice);
	}
}

static void end_usual_window(struct path_choice *choice, const struct window *window)
{
	const bool same_clients = window->n_active == choice->n_active;

	learn_rates(choice, window, same_clients ? 0.5 : 0);
	if (!same_clients)
		choice->windows_left = MIN(choice->windows_left, MIN_WINDOWS_BETWEEN);

	/* If clients have come or gone, some were there for only a part of this window, so the trial waits for a while.
	 */
	if (--choice->windows_left <= (same_clients ? 0 : -MIN_WINDOWS_BETWEEN)) {
		choice->on_trial = true;
		change_path(choice);
	}
}

static void end_window(struct path_choice *choice, const struct window *window)
{
	if (!window->daemon_may_win) {
		choice->merge = choice->on_trial = choice->settling = false;
		choice->windows_left = 1;
	} else if (choice->settling) {
		choice->settling = false;
		return;
	} else if (choice->on_trial) {
		end_trial(choice, window);
	} else {
		end_usual_window(choice, window);
	}
	choice->n_active = window->n_active;
}

void path_choice_update(struct path_choice *choice, uint64_t now)
{
	const uint64_t length_ns = now - choice->window_start_ns;
	struct path_client *client;

	if (length_ns < MIN_WINDOW_NS)
		return;

	const struct window window = sum_window(choice, now);
	if (length_ns < MAX_WINDOW_NS && window.passes < WINDOW_PASSES * window.n_active)
		return;
	end_window(choice, &window);
	choice->window_start_ns = now;
	TAILQ_FOREACH (client, &choice->clients, link)
		client->work = client->passes = 0;
}
