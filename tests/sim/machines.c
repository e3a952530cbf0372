#include <math.h>

#include "common/util.h"
#include "tests/sim/sim.h"

/* A roofline. A BF16 weight is two bytes, and two FLOP for each row. */
static double cpu_layer_us(const struct cost_shape *shape, uint32_t rows)
{
	double live_experts = shape->experts * (1 - pow(1 - (double)shape->top_k / shape->experts, rows));

	return 30 + shape->slot_flop * fmax(live_experts / 36e3, (double)rows * shape->top_k / 300e3);
}

const struct sim_machine sim_cpu = { { 32, 8, 8, 6.0 * 1024 * 512 }, 12, cpu_layer_us, .socket_us = 20 };

/* The fastest of vLLM, SGLang and TensorRT-LLM with balanced routing, from the H100 SXM tables of NVIDIA's
 * ai-dynamo/aiconfigurator. */
static double h100_layer_us(const struct cost_shape *shape, uint32_t rows)
{
	static const struct {
		double rows, us;
	} points[] = { { 1, 45 }, { 8, 217 }, { 32, 422 }, { 128, 427 }, { 512, 471 }, { 2048, 593 }, { 8192, 1305 } };
	size_t i = 1;

	while (i + 1 < ARRAY_SIZE(points) && points[i].rows < rows)
		i++;

	double along = (rows - points[i - 1].rows) / (points[i].rows - points[i - 1].rows);
	return points[i - 1].us + along * (points[i].us - points[i - 1].us);
}

const struct sim_machine sim_h100 = {
	{ 128, 8, 200, 6.0 * 2048 * 768 }, 48, h100_layer_us, .socket_us = 20, .shared = true
};

static const struct sim_machine cpu_beside_h100 = { { 128, 8, 8, 6.0 * 2048 * 768 }, .layer_us = cpu_layer_us };

const struct sim_machine sim_h100_and_cpu = {
	{ 128, 8, 200, 6.0 * 2048 * 768 },
	48,
	h100_layer_us,
	.socket_us = 20,
	.shared = true,
	.switch_us = 25,
	.second = &cpu_beside_h100,
	.second_layers = { UINT64_C(0xff) << 40 },
};
