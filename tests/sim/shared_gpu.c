/* Prints when it pays to share an H100 through moed, by simulation. docs/performance.md has the assumptions. */
#include <stdio.h>

#include "common/util.h"
#include "tests/sim/sim.h"

#define ATTENTION_US 150
#define TIME_SLICE_US 2000

/* Clients that run the layer themselves launch ahead, so they keep the GPU for whole time slices. */
static double rate_without_moed(const struct sim_machine *machine, uint32_t clients, uint32_t rows)
{
	double useful = clients > 1 ? TIME_SLICE_US / (TIME_SLICE_US + machine->switch_us) : 1;

	return useful * rows * 1e6 / (ATTENTION_US + machine->layer_us(&machine->shape, rows));
}

int main(void)
{
	static const uint32_t loads[][2] = { { 1, 1 },	{ 8, 1 },  { 64, 1 },  { 256, 1 },
					     { 1, 16 }, { 8, 16 }, { 64, 16 }, { 256, 16 } };
	static const double switches_us[] = { 25, 50, 100, 200 };

	printf("Simulated throughput over that of clients which run the layer themselves (and clients a batch)\n\n");
	printf("| Clients | Tokens each |");
	for (size_t s = 0; s < ARRAY_SIZE(switches_us); s++)
		printf(" %.0f µs a switch |", switches_us[s]);
	for (size_t i = 0; i < ARRAY_SIZE(loads); i++) {
		uint32_t clients = loads[i][0], rows = loads[i][1];
		struct sim_setup setup = {
			sim_h100, { { clients, rows, ATTENTION_US } }, .warm_up_s = 10, .seconds = 10
		};

		printf("\n| %u | %u |", clients, rows);
		for (size_t s = 0; s < ARRAY_SIZE(switches_us); s++) {
			setup.machine.switch_us = switches_us[s];

			struct sim_score score = sim_run(&setup);
			printf(" %.2f (%.0f) |",
			       score.groups[0].rate / rate_without_moed(&setup.machine, clients, rows),
			       score.clients_per_batch);
		}
	}
	putchar('\n');
	return 0;
}
