/* The choice between direct calls and the daemon, with clients whose speed on each path is given. */
#include "daemon/sched/path_choice.h"

#include "common/util.h"
#include "tests/support/runner.h"

#define TICK_NS (25 * NS_PER_MS)
#define LAYERS 24
#define MAX_CLIENTS 8

static const struct cost_shape shape = { 32, 8, 8, 1e6 };

struct world {
	struct path_choice choice;
	struct path_client clients[MAX_CLIENTS];
	double owed[MAX_CLIENTS]; /* Fractions of a call are carried over. */
	uint64_t now;
};

struct speeds {
	size_t clients;
	double direct, merged; /* Each client makes so many calls in a second. */
	double noise;	       /* Each tick's speed is off by up to this share. */
};

static void world_init(struct world *world)
{
	*world = (struct world){ .now = NS_PER_S };
	path_choice_init(&world->choice);
	for (size_t i = 0; i < MAX_CLIENTS; i++)
		TAILQ_INSERT_TAIL(&world->choice.clients, &world->clients[i], link);
}

/* Returns the share of the time that was spent on the daemon's path. */
static double live(struct world *world, struct speeds speeds, unsigned seconds)
{
	const uint64_t ticks = seconds * NS_PER_S / TICK_NS;
	double merged = 0;

	for (uint64_t tick = 0; tick < ticks; tick++) {
		const double rate = world->choice.merge ? speeds.merged : speeds.direct;

		merged += world->choice.merge;
		for (size_t i = 0; i < speeds.clients; i++) {
			world->owed[i] += rate * (1 + speeds.noise * (2 * drand48() - 1)) * TICK_NS / NS_PER_S;
			for (; world->owed[i] >= 1; world->owed[i]--)
				path_client_add_call(&world->clients[i], &shape, shape.top_k, LAYERS);
		}
		path_choice_update(&world->choice, world->now += TICK_NS);
	}
	return merged / (double)ticks;
}

START_TEST(a_lone_client_is_never_sent_to_the_daemon)
{
	struct world world;

	world_init(&world);
	ck_assert_double_eq(live(&world, (struct speeds){ 1, 1000, 2000 }, 60), 0);
}
END_TEST

START_TEST(unless_the_daemon_has_more_threads)
{
	struct world world;

	world_init(&world);
	world.clients[0].has_fewer_threads = true;
	ck_assert_double_gt(live(&world, (struct speeds){ 1, 1000, 2000 }, 60), 0.9);
}
END_TEST

/* The slow ones are as on a large model. */
START_TEST(the_choice_stays_near_the_faster_path)
{
	static const struct speeds cases[] = {
		{ 2, 1000, 600, 0.3 }, { 2, 1000, 950, 0.3 }, { 4, 1000, 1100, 0.3 }, { 8, 500, 1500, 0.3 },
		{ 4, 60, 40, 0.3 },    { 4, 40, 60, 0.3 },    { 3, 3000, 1000 },
	};
	const struct speeds speeds = cases[_i];
	struct world world;

	world_init(&world);

	const double merged = live(&world, speeds, speeds.direct > 100 ? 20 : 200);
	ck_assert_double_gt(merged * speeds.merged + (1 - merged) * speeds.direct,
			    0.95 * MAX(speeds.direct, speeds.merged));
}
END_TEST

START_TEST(the_choice_follows_the_clients)
{
	struct world world;

	world_init(&world);
	ck_assert_double_lt(live(&world, (struct speeds){ 2, 1000, 500 }, 10), 0.1);
	ck_assert_double_gt(live(&world, (struct speeds){ 8, 300, 600 }, 10), 0.7);
	ck_assert_double_lt(live(&world, (struct speeds){ 1, 2000, 1500 }, 2), 0.15);
	ck_assert(!world.choice.merge);
}
END_TEST

START_TEST(a_client_that_comes_and_goes_does_not_prevent_trials)
{
	struct world world;
	double merged = 0;

	world_init(&world);
	for (int tick = 0; tick < 2000; tick++) {
		for (int call = 0; call < (world.choice.merge ? 60 : 30); call++)
			for (size_t i = 0; i < 3; i++)
				path_client_add_call(&world.clients[i], &shape, shape.top_k, LAYERS);
		if (tick % 8 == 0)
			path_client_add_call(&world.clients[3], &shape, shape.top_k, LAYERS);
		merged += world.choice.merge;
		path_choice_update(&world.choice, world.now += TICK_NS);
	}
	ck_assert_double_gt(merged / 2000, 0.8);
}
END_TEST

START_TEST(one_client_cannot_outvote_three)
{
	struct world world;
	double merged = 0;

	world_init(&world);
	for (int tick = 0; tick < 2000; tick++) {
		for (int call = 0; call < (world.choice.merge ? 22 : 20); call++)
			for (size_t i = 0; i < 3; i++)
				path_client_add_call(&world.clients[i], &shape, shape.top_k, LAYERS);
		for (int call = 0; call < (world.choice.merge ? 1 : 1000); call++)
			path_client_add_call(&world.clients[3], &shape, shape.top_k, LAYERS);
		merged += world.choice.merge;
		path_choice_update(&world.choice, world.now += TICK_NS);
	}
	ck_assert_double_gt(merged / 2000, 0.85);
}
END_TEST

int main(void)
{
	Suite *suite = suite_create("path choice");
	TCase *tests = tcase_create("path choice");

	tcase_add_test(tests, a_lone_client_is_never_sent_to_the_daemon);
	tcase_add_test(tests, unless_the_daemon_has_more_threads);
	tcase_add_loop_test(tests, the_choice_stays_near_the_faster_path, 0, 7);
	tcase_add_test(tests, the_choice_follows_the_clients);
	tcase_add_test(tests, a_client_that_comes_and_goes_does_not_prevent_trials);
	tcase_add_test(tests, one_client_cannot_outvote_three);
	suite_add_tcase(suite, tests);
	return run_suite(suite);
}
