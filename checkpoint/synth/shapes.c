#include "checkpoint/synth/shapes.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "common/util.h"

#define CUSTOM_GROUPS 4
#define CUSTOM_TOP_GROUPS 2
#define CUSTOM_SCALE 2.5

#define SIZES(h, i, e, k) .hidden = (h), .width = (i), .experts = (e), .top_k = (k)

static const struct {
	const char *name, *model_type;
	struct synth_shape shape;
} named[] = {
	{ "tiny", "qwen3_moe", { SIZES(64, 32, 8, 2) } },
	{ "small", "qwen3_moe", { SIZES(1024, 512, 32, 8) } },
	{ "deepseek-v2-lite", "deepseek_v2", { SIZES(2048, 1408, 64, 6), .shared = 2, .scale = 1 } },
	{ "deepseek-v2", "deepseek_v2", { SIZES(5120, 1536, 160, 6), .shared = 2, .groups = 8, 3, .scale = 16 } },
	{ "deepseek-v3", "deepseek_v3", { SIZES(7168, 2048, 256, 8), .shared = 1, .groups = 8, 4, .scale = 2.5 } },
	{ "deepseek-v4-flash", "deepseek_v4", { SIZES(4096, 2048, 256, 6), .shared = 1, .scale = 1.5 } },
	{ "gemma-4-26b", "gemma4", { SIZES(2816, 704, 128, 8), .shared = 3 } },
	{ "glm-4.5-air", "glm4_moe", { SIZES(4096, 1408, 128, 8), .shared = 1, .scale = 1 } },
	{ "glm-4.5", "glm4_moe", { SIZES(5120, 1536, 160, 8), .shared = 1, .scale = 2.5 } },
	{ "gpt-oss-20b", "gpt_oss", { SIZES(2880, 2880, 32, 4) } },
	{ "gpt-oss-120b", "gpt_oss", { SIZES(2880, 2880, 128, 4) } },
	{ "granite-1b", "granitemoe", { SIZES(1024, 512, 32, 8) } },
	{ "granite-3b", "granitemoe", { SIZES(1536, 512, 40, 8) } },
	{ "kimi-k2", "deepseek_v3", { SIZES(7168, 2048, 384, 8), .shared = 1, .scale = 2.827 } },
	{ "llama-4-scout", "llama4", { SIZES(5120, 8192, 16, 1), .shared = 1 } },
	{ "minimax-m2", "minimax_m2", { SIZES(3072, 1536, 256, 8) } },
	{ "mixtral-8x7b", "mixtral", { SIZES(4096, 14336, 8, 2) } },
	{ "mixtral-8x22b", "mixtral", { SIZES(6144, 16384, 8, 2) } },
	{ "nemotron-3-super", "nemotron_h", { SIZES(4096, 2688, 512, 22), .shared = 2, .latent = 1024, .scale = 1 } },
	{ "olmoe-1b-7b", "olmoe", { SIZES(2048, 1024, 64, 8) } },
	{ "qwen1.5-moe", "qwen2_moe", { SIZES(2048, 1408, 60, 4), .shared = 4 } },
	{ "qwen3-30b", "qwen3_moe", { SIZES(2048, 768, 128, 8) } },
	{ "qwen3-235b", "qwen3_moe", { SIZES(4096, 1536, 128, 8) } },
	{ "qwen3-next-80b", "qwen3_next", { SIZES(2048, 512, 512, 10), .shared = 1 } },
	{ "qwen3-coder-480b", "qwen3_moe", { SIZES(6144, 2560, 160, 8) } },
};

static int parse_name(const char *text, struct synth_shape *ret, struct error *err)
{
	struct name_list names = { "" };

	for (size_t i = 0; i < ARRAY_SIZE(named); i++) {
		if (strcasecmp(text, named[i].name) == 0) {
			*ret = named[i].shape;
			return family_find(named[i].model_type, &ret->family, err);
		}
		name_list_add(&names, named[i].name);
	}
	return error_set(err, -EINVAL, "\"%.40s\" is not a shape; choose %s, or FAMILY:H,I,E,K", text, names.text);
}

static bool parse_sizes(const char *text, struct synth_shape *shape)
{
	uint32_t *sizes[] = { &shape->hidden, &shape->width, &shape->experts, &shape->top_k };

	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		char *end;
		unsigned long long value = strtoull(text, &end, 10);

		if (!isdigit((unsigned char)*text) || value > UINT32_MAX ||
		    *end != (i + 1 < ARRAY_SIZE(sizes) ? ',' : 0))
			return false;
		*sizes[i] = (uint32_t)value;
		text = end + 1;
	}
	return true;
}

/* Such a shape is for tests, so it uses every feature that its family has. */
static int parse_custom(const char *text, const char *colon, struct synth_shape *ret, struct error *err)
{
	char model_type[64];

	*ret = (struct synth_shape){ .shared = 1, .scale = CUSTOM_SCALE };
	if (!parse_sizes(colon + 1, ret))
		return error_set(err, -EINVAL, "\"%.80s\" is not FAMILY:H,I,E,K, such as deepseek_v3:72,40,16,4", text);

	uint32_t group_size = ret->experts / CUSTOM_GROUPS;
	if (ret->experts % CUSTOM_GROUPS == 0 && group_size >= 2 && ret->top_k <= group_size * CUSTOM_TOP_GROUPS) {
		ret->groups = CUSTOM_GROUPS;
		ret->top_groups = CUSTOM_TOP_GROUPS;
	}
	snprintf(model_type, sizeof model_type, "%.*s", (int)(colon - text), text);
	return family_find(model_type, &ret->family, err);
}

int synth_shape_parse(const char *text, struct synth_shape *ret, struct error *err)
{
	const char *colon = strchr(text, ':');

	return colon ? parse_custom(text, colon, ret, err) : parse_name(text, ret, err);
}
