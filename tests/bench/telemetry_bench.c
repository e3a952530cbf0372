/* What telemetry adds to a small request. It cannot be turned off, so each part is measured by itself. */
#include <math.h>
#include <stdio.h>

#include "daemon/telemetry/layer_meter.h"
#include "tests/bench/quantile.h"
#include "tests/bench/subject.h"

#define ROWS 2
#define EXPERTS 32
#define TOP_K 8
#define PAIRS 101
#define REQUESTS 100
#define REPEATS 1000

/* As the daemon meters a batch of one request, after the caches have lost the meters to the weights. */
static double metering_seconds(void)
{
	static struct meter meters[2];
	static volatile char flood[64 << 20];
	const float probability[EXPERTS] = { 1 };
	const struct segment segment = { OP_LAYER, .rows = ROWS, .top_k = TOP_K,
					 .used_ids = (int32_t[ROWS * TOP_K]){ 1, 9, 17, 25 },
					 .health = { ROWS, (uint32_t[]){ 3 }, 1, probability } };
	struct layer_meter layer;
	double seconds[PAIRS] = { NAN };
	bool ready = layer_meter_init(&layer, (struct layer_footprint){ 0 }, (struct layer_sizes){ .experts = EXPERTS },
				      10 * NS_PER_S);

	for (int m = 0; m < 2; m++)
		meter_init(&meters[m], 10 * NS_PER_S, now_ns());
	for (uint32_t i = 0; ready && i < PAIRS; i++) {
		for (size_t at = 0; at < sizeof flood; at += 64)
			flood[at]++;

		uint64_t start = now_ns();
		struct work share;

		layer_meter_divide(&layer, &segment, 1, NS_PER_MS, &share);
		layer_meter_add(&layer, &segment, now_ns());
		for (int m = 0; m < 2; m++) {
			meter_add_work(&meters[m], &(struct batch_outline){ i + 1, ROWS, 1 }, &share, start);
			meter_add_success(&meters[m], 20 * NS_PER_US, NS_PER_MS, start);
		}
		seconds[i] = (double)(now_ns() - start) / NS_PER_S;
	}
	layer_meter_destroy(&layer);
	return ready ? median(seconds, PAIRS) : NAN;
}

/* What logits add to a request that runs no expert: scoring them, which a router does anyway, and summing the scores.
 */
static int time_health(struct subject *subject, double *ret_seconds, struct moe_error *err)
{
	struct moe_call call = { sizeof call, MOE_OP_EXPERTS, subject->model, subject->layer->number, ROWS };
	double added[REPEATS];

	call.x = call.y = (struct moe_tensor){ subject->buffer, .dtype = MOE_BF16 };
	call.ids = (struct moe_tensor){ subject->buffer, (char *)subject->ids - (char *)subject->x, .dtype = MOE_I32 };
	memset(subject->ids, MOE_EXPERT_NONE, sizeof(int32_t[ROWS][TOP_K]));
	for (int i = 0; i < REPEATS; i++) {
		double seconds[2];

		for (int with = 0; with < 2; with++) {
			uint64_t start = now_ns();

			call.logits = with ? call.x : (struct moe_tensor){ 0 };
			if (moe_run(subject->client, &call, err) < 0)
				return err->code;
			seconds[with] = (double)(now_ns() - start) / NS_PER_S;
		}
		added[i] = seconds[1] - seconds[0];
	}
	*ret_seconds = median(added, REPEATS);
	return 0;
}

/* The mean, since a sample delays few requests. */
static int time_requests(struct subject *subject, bool watched, double *ret_seconds, struct error *err)
{
	struct moe_subscription *subscription = NULL;
	double seconds = 0;

	int r = watched ? moe_subscribe(subject->client, MOE_TOPIC_STATS, 10, &subscription, (struct moe_error *)err)
			: 0;
	*ret_seconds = 0;
	for (int i = 0; r == 0 && i < REQUESTS; i++) {
		subject_draw_tokens(subject, ROWS);
		r = subject_run(subject, ROWS, &seconds, err);
		*ret_seconds += seconds / REQUESTS;
	}
	moe_unsubscribe(subscription);
	return r;
}

static int measure(struct subject *subject, struct error *err)
{
	double plain[PAIRS], ratios[PAIRS], health = 0;

	for (int i = 0; i < PAIRS; i++) {
		double seconds[2];

		for (int turn = i; turn < i + 2; turn++)
			if (time_requests(subject, turn % 2, &seconds[turn % 2], err) < 0)
				return err->code;
		plain[i] = seconds[0];
		ratios[i] = seconds[1] / seconds[0];
	}
	if (time_health(subject, &health, (struct moe_error *)err) < 0)
		return err->code;

	double request = median(plain, PAIRS), metering = metering_seconds();
	printf("a request of %d tokens   %.0f us\n", ROWS, request * 1e6);
	printf("router health           %.1f us, %.2f%%\n", health * 1e6, 100 * health / request);
	printf("meters                  %.1f us, %.2f%%\n", metering * 1e6, 100 * metering / request);
	printf("a subscriber at 10 ms   %.2f%%", 100 * (median(ratios, PAIRS) - 1));
	printf(" (quartiles %.1f%% and %.1f%%)\n", 100 * (quantile(ratios, PAIRS, 0.25) - 1),
	       100 * (quantile(ratios, PAIRS, 0.75) - 1));
	return 0;
}

int main(void)
{
	struct subject subject;
	struct error err;

	int r = subject_open(&subject, (struct subject_options){ "small", "bf16", ROWS, .layers = 12 }, &err);
	if (r == 0)
		r = measure(&subject, &err);
	subject_close(&subject);
	if (r < 0)
		fprintf(stderr, "%s\n", err.message);
	return r < 0;
}
