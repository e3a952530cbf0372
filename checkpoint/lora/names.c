#include "checkpoint/lora/names.h"

#include <stdlib.h>

#include "checkpoint/layer/block.h"
#include "common/util.h"

/* A name is a path of words with dots between them. */

/* Returns the rest of the path, or NULL if it does not start so. */
static const char *after(const char *path, const char *start)
{
	return strncmp(path, start, strlen(start)) == 0 ? path + strlen(start) : NULL;
}

/* Returns the rest of the path after a module and its dot, or NULL. The module "" is the start of every path. */
static const char *inside(const char *path, const char *module)
{
	const char *rest = module ? after(path, module) : NULL;

	if (!rest || !*module)
		return rest;
	return after(rest, ".");
}

/* Returns NULL after the last word. */
static const char *next_word(const char *path)
{
	const char *dot = strchr(path, '.');

	return dot ? dot + 1 : NULL;
}

/* ---- One spelling ---- */

/* torch.compile, FSDP and activation checkpointing each add a word to the names of what they wrap, at any depth. */
static const char *const wrappers[] = { "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module" };

const char *adapter_wrapper_in(const char *text)
{
	for (size_t i = 0; i < ARRAY_SIZE(wrappers); i++)
		if (strstr(text, wrappers[i]))
			return wrappers[i];
	return NULL;
}

/* A model's own state dict also has the adapter's name in it, as in "lora_A.default.weight". */
static bool is_added_word(const char *word, const char *previous)
{
	for (size_t i = 0; i < ARRAY_SIZE(wrappers); i++)
		if (inside(word, wrappers[i]))
			return true;
	return after(previous, "lora_") && (inside(word, "default") || strcmp(word, "default") == 0);
}

static void copy_own_words(char *out, const char *name)
{
	const char *start = out, *previous = "";

	for (const char *word = name; word; previous = word, word = next_word(word)) {
		if (is_added_word(word, previous))
			continue;
		if (out > start)
			*out++ = '.';
		out = mempcpy(out, word, strcspn(word, "."));
	}
	*out = '\0';
}

/* What precedes PEFT's root is a trainer's. Without that root, only DistributedDataParallel's word is known to be. */
static const char *without_root(const char *name)
{
	for (const char *word = name; word; word = next_word(word))
		if (after(word, ADAPTER_ROOT))
			name = after(word, ADAPTER_ROOT);
	return inside(name, "module") ? next_word(name) : name;
}

static int rename_tensor(const struct tensor **entry, struct pool *pool, struct error *err)
{
	const size_t root = strlen(ADAPTER_ROOT);
	char *name = malloc(root + strlen((*entry)->name) + 1);

	if (!name)
		return error_no_memory(err);
	copy_own_words(mempcpy(name, ADAPTER_ROOT, root), (*entry)->name);

	const char *own = without_root(name + root);
	const size_t size = root + strlen(own) + 1;
	memmove(name + root, own, size - root);

	struct tensor *copy = strcmp(name, (*entry)->name) != 0 ? pool_alloc(pool, 1, sizeof *copy + size) : NULL;
	if (copy) {
		*copy = **entry;
		copy->name = memcpy(copy + 1, name, size);
		*entry = copy;
	}
	free(name);
	return pool->failed ? error_no_memory(err) : 0;
}

int adapter_names_normalize(struct tensor_list tensors, struct pool *pool, struct error *err)
{
	for (size_t i = 0; i < tensors.count; i++) {
		int r = rename_tensor(&tensors.items[i], pool, err);
		if (r < 0)
			return r;
	}
	tensors_sort(tensors);
	for (size_t i = 1; i < tensors.count; i++)
		if (strcmp(tensors.items[i - 1]->name, tensors.items[i]->name) == 0)
			return tensor_refuse(tensors.items[i], -EINVAL, err,
					     "is there twice, under names that differ only in a prefix or a wrapper");
	return 0;
}

/* ---- Parts of a model ---- */

/* These have layers like the language model's, and even experts, but the daemon serves none of them. */
static bool is_in_other_tower(const char *name)
{
	static const char *const towers[] = { "audio_encoder",	"audio_model",	"audio_tower",	"mtp",	 "talker",
					      "vision_encoder", "vision_model", "vision_tower", "visual" };

	for (const char *word = name; word; word = next_word(word))
		for (size_t i = 0; i < ARRAY_SIZE(towers); i++)
			if (inside(word, towers[i]))
				return true;
	return false;
}

/* Whether the path leads into the module that has this weight, which may be NULL. */
static bool is_beside(const char *path, const char *weight)
{
	const char *dot = weight ? strrchr(weight, '.') : NULL;

	return dot && strncmp(path, weight, dot + 1 - weight) == 0;
}

/* transformers calls them "experts" in memory, whatever the family calls them on disk. */
static bool starts_routed(const struct model_family *family, const char *path)
{
	for (size_t i = 0; i < FAMILY_MAX_CHOICES && family->layouts[i]; i++) {
		const struct mlp_layout *layout = family->layouts[i];

		if (!layout->numbered && (is_beside(path, layout->gate_up) || is_beside(path, layout->gate) ||
					  is_beside(path, layout->up) || is_beside(path, layout->down)))
			return true;
	}
	return inside(path, "experts");
}

static bool starts_shared(const struct model_family *family, const char *path)
{
	for (size_t i = 0; i < FAMILY_MAX_CHOICES; i++)
		if (inside(path, family->shared.modules[i]))
			return true;
	return false;
}

/* The router, the shared expert's gate and the latent projections. `path` is relative to a block, or NULL. */
static bool starts_other_matrix(const struct model_family *family, const char *path)
{
	if (!path)
		return false;
	for (size_t i = 0; i < FAMILY_MAX_CHOICES; i++)
		if (is_beside(path, family->routers[i]) || is_beside(path, family->shared.gate.names[i]))
			return true;
	return is_beside(path, family->to_latent) || is_beside(path, family->from_latent);
}

/* `path` is relative to a layer. Attention may have a "gate" too, so such a name counts only in the block's module. */
static bool is_in_block(const struct model_family *family, const char *path, bool layer_exists)
{
	for (const char *word = path; word; word = next_word(word))
		if (starts_shared(family, word))
			return true;
	for (size_t i = 0; layer_exists && i < FAMILY_MAX_CHOICES; i++)
		if (starts_other_matrix(family, inside(path, family->blocks[i])))
			return true;
	return layer_exists && starts_other_matrix(family, inside(path, family->decoder_block));
}

enum model_part adapter_part_of(const struct model_config *model, const char *name)
{
	if (is_in_other_tower(name))
		return PART_ELSEWHERE;
	for (const char *word = name; word; word = next_word(word))
		if (starts_routed(&model->family, word))
			return PART_ROUTED;
	for (const char *word = name; word; word = next_word(word)) {
		const size_t digits = strspn(word, "0123456789");

		if (digits > 0 && word[digits] == '.') {
			const bool exists = strtoul(word, NULL, 10) < model->layers.count;

			return is_in_block(&model->family, next_word(word), exists) ? PART_BLOCK : PART_ELSEWHERE;
		}
	}
	return PART_ELSEWHERE;
}
