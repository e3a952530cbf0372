/* Chooses a row's experts from its logits. A warp takes a row, with a key for each expert and then for each group. */
#pragma once

#include "kernels/cuda/scores.cuh"

/* Ranks are compared as integer keys, which have room below every number for NaN, and below that for what may not be
 * chosen. So a row of NaNs still gets distinct experts. */
constexpr uint32_t KEY_BARRED = 0, KEY_NAN = 1, SIGN_BIT = 0x80000000;

DEVICE uint32_t key_of(float rank)
{
	uint32_t bits = __float_as_uint(rank + 0.0F); /* so that -0 ties with +0 */

	if ((bits & ~SIGN_BIT) > __float_as_uint(INFINITY))
		return KEY_NAN;
	return bits & SIGN_BIT ? ~bits : bits | SIGN_BIT;
}

DEVICE float rank_of(uint32_t key)
{
	return __uint_as_float(key & SIGN_BIT ? key ^ SIGN_BIT : ~key);
}

/* Where only their order matters, logits stand in for scores: they still differ where those have saturated. */
DEVICE float rank_expert(const routing_rule &rule, const Scorer &scorer, float logit, uint32_t expert)
{
	if (rule.select_bias)
		return score_of(scorer, logit) + rule.select_bias[expert];
	return rule.group_leaders == 1 ? logit : score_of(scorer, logit);
}

/* Returns the index of the highest key, the lowest on a tie, and bars it. A lane touches only the keys whose index is
 * its own modulo 32, so no barrier is needed between calls. */
DEVICE uint32_t take_best(uint32_t *keys, uint32_t n)
{
	uint32_t best = KEY_BARRED, index = 0;

	for (uint32_t i = lane_id(); i < n; i += WARP_LANES) {
		if (keys[i] > best) {
			best = keys[i];
			index = i;
		}
	}

	const uint32_t highest = __reduce_max_sync(ALL_LANES, best);

	index = __reduce_min_sync(ALL_LANES, best == highest ? index : n);
	if (index % WARP_LANES == lane_id())
		keys[index] = KEY_BARRED;
	return index;
}

DEVICE uint32_t group_merit(const uint32_t *keys, uint32_t size, uint32_t leaders)
{
	uint32_t first = KEY_BARRED, second = KEY_BARRED;

	for (uint32_t i = 0; i < size; i++) {
		uint32_t key = keys[i];

		if (key > second)
			second = smaller(key, first);
		if (key > first)
			first = key;
	}
	return leaders == 1 ? first : key_of(rank_of(first) + rank_of(second));
}

DEVICE void bar_losing_groups(const routing_rule &rule, uint32_t *keys, uint32_t experts)
{
	const uint32_t size = experts / rule.n_groups;
	uint32_t *merits = keys + experts;

	__syncwarp();
	for (uint32_t g = lane_id(); g < rule.n_groups; g += WARP_LANES)
		merits[g] = group_merit(keys + g * size, size, rule.group_leaders);
	for (uint32_t i = 0; i < rule.top_groups; i++)
		take_best(merits, rule.n_groups);
	__syncwarp();
	for (uint32_t e = lane_id(); e < experts; e += WARP_LANES)
		if (merits[e / size] != KEY_BARRED) /* its group was not taken */
			keys[e] = KEY_BARRED;
}

/* The share of logit `best` in a softmax over itself and its close rivals. */
DEVICE float mixer_score(const routing_rule &rule, const float *logits, const uint32_t *keys, uint32_t experts,
			 uint32_t best)
{
	const float m = logits[best];
	float rivals = 0.0F;

	for (uint32_t e = lane_id(); e < experts; e += WARP_LANES) {
		const float z = logits[e];

		if (keys[e] != KEY_BARRED && m - z <= 2.0F * rule.jitter * fmaxf(fabsf(z), m))
			rivals += expf(z - m);
	}
	return 1.0F / (1.0F + warp_sum(rivals));
}

/* Lane k holds a row's k-th choice. The lanes beyond top_k hold zeros. */
struct Choice {
	int32_t id;
	float score;
};

DEVICE Choice choose_by_rank(const routing_rule &rule, const Scorer &scorer, const float *logits, uint32_t experts,
			     uint32_t *keys)
{
	const bool mixing = rule.score == ROUTER_SPARSE_MIXER;
	Choice own = {};

	for (uint32_t e = lane_id(); e < experts; e += WARP_LANES)
		keys[e] = key_of(rank_expert(rule, scorer, logits[e], e));
	if (rule.top_groups < rule.n_groups)
		bar_losing_groups(rule, keys, experts);
	for (uint32_t k = 0; k < rule.top_k; k++) {
		const uint32_t best = take_best(keys, experts);
		const float share = mixing ? mixer_score(rule, logits, keys, experts, best) : 0.0F;

		if (k == lane_id())
			own = { (int32_t)best, share };
	}
	if (!mixing && lane_id() < rule.top_k)
		own.score = score_of(scorer, logits[own.id]);
	return own;
}

DEVICE Choice choose_by_token(const routing_rule &rule, const Scorer &scorer, const float *logits, const view &tokens,
			      uint32_t own_row)
{
	const uint64_t token =
		__shfl_sync(ALL_LANES, lane_id() == 0 ? load_id(view_row(tokens, own_row), tokens.dtype, 0) : 0, 0);

	if (lane_id() >= rule.top_k)
		return {};
	if (token >= rule.vocabulary)
		return { EXPERT_BAD_TOKEN, 0.0F };

	const int32_t id = rule.token_experts[token * rule.top_k + lane_id()];

	return { id, score_of(scorer, logits[id]) };
}

DEVICE float weight_of(const routing_rule &rule, const Choice &own)
{
	float weight = own.score;

	if (rule.renormalize)
		weight /= warp_sum(weight) + rule.renormalize_epsilon;
	if (own.id == EXPERT_BAD_TOKEN)
		return 0.0F;
	return weight * rule.scale * (rule.expert_scale ? rule.expert_scale[own.id] : 1.0F);
}

DEVICE void report_choice(const device_segment &segment, uint32_t own_row, uint32_t k, int32_t id, float weight)
{
	if (segment.ids.dtype == DTYPE_I32)
		((int32_t *)view_row(segment.ids, own_row))[k] = id;
	else if (segment.ids.dtype == DTYPE_I64)
		((int64_t *)view_row(segment.ids, own_row))[k] = id;
	if (segment.weights.dtype)
		store_float(view_row(segment.weights, own_row), segment.weights.dtype, k, weight);
}

DEVICE void choose_experts(const device_batch &batch, const top_k_step &p, uint32_t row, uint32_t *keys)
{
	static_assert(LAYER_MAX_TOP_K <= WARP_LANES, "lane k holds the k-th choice");
	const uint32_t experts = batch.experts, lane = lane_id();
	const device_segment &segment = segment_of(batch, row);
	const uint32_t own_row = row - segment.first_row;
	const float *logits = p.logits + (uint64_t)row * p.logit_pitch;
	Scorer scorer = { p.rule.score, {} };

	if (scorer.kind == ROUTER_SOFTMAX)
		scorer.softmax = softmax_of(logits, DTYPE_F32, experts);
	if (segment.want_logits)
		for (uint32_t e = lane; e < experts; e += WARP_LANES)
			p.host_logits[(uint64_t)row * experts + e] = logits[e];

	const Choice own = p.rule.vocabulary ? choose_by_token(p.rule, scorer, logits, segment.token_ids, own_row)
					     : choose_by_rank(p.rule, scorer, logits, experts, keys);
	const float weight = weight_of(p.rule, own);

	if (lane < p.rule.top_k) {
		fill_slot(batch, segment, row, lane, own.id, weight);
		report_choice(segment, own_row, lane, own.id, weight);
	}
}
