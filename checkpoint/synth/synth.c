#include "checkpoint/synth.h"

#include <dirent.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "checkpoint/container/shards.h"
#include "checkpoint/lora/adapter_config.h"
#include "checkpoint/synth/config.h"
#include "checkpoint/synth/weights.h"
#include "common/json.h"

#define MARK_KEY "moectl_synth" /* in the config of a folder, or the header of a GGUF, that may be overwritten */

static bool made_by_synth(const char *config_path)
{
	json_object *config;

	if (json_file_load(config_path, &config, NULL) < 0)
		return false;
	bool marked = json_object_object_get_ex(config, MARK_KEY, NULL);
	json_object_put(config);
	return marked;
}

static int check_holds_no_checkpoint(const char *folder, struct error *err)
{
	static const char pattern[] = "@(" CONFIG_FILE "|" ADAPTER_CONFIG_FILE "|*.safetensors*|pytorch_model*|*.gguf)";
	DIR *dir = opendir(folder);
	int r = 0;

	if (!dir)
		return error_errno(err, "cannot open the folder %s", folder);
	for (const struct dirent *entry; r == 0 && (entry = readdir(dir));)
		if (fnmatch(pattern, entry->d_name, FNM_EXTMATCH) == 0)
			r = error_set(err, -EEXIST,
				      "%s holds %s, which moectl synth did not make; choose another folder", folder,
				      entry->d_name);
	closedir(dir);
	return r;
}

/* As mkdir -p. */
static int make_folder(const char *folder, struct error *err)
{
	char path[PATH_MAX];
	size_t length = strlen(folder);

	if (length >= sizeof path)
		return error_set(err, -ENAMETOOLONG, "the folder's name is too long");
	for (size_t end = 1; end <= length; end++) {
		if (folder[end] != '/' && end < length)
			continue;
		snprintf(path, sizeof path, "%.*s", (int)end, folder);
		if (mkdir(path, 0777) < 0 && errno != EEXIST)
			return error_errno(err, "cannot make the folder %s", path);
	}
	return 0;
}

/* Old files are unlinked, not rewritten: they may be links, or open in a daemon. */
static int clear_folder(const char *folder, const char *config_path, const char *weights_path, struct error *err)
{
	int r = make_folder(folder, err);

	if (r < 0)
		return r;
	if (!made_by_synth(config_path))
		return check_holds_no_checkpoint(folder, err);
	if ((unlink(weights_path) < 0 && errno != ENOENT) || unlink(config_path) < 0)
		return error_errno(err, "cannot replace the checkpoint in %s", folder);
	return 0;
}

static int write_config(const char *path, json_object *config, struct error *err)
{
	const char *text = json_object_to_json_string_ext(config, JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED);

	if (!text)
		return error_no_memory(err);
	FILE *out = fopen(path, "wxe");
	if (!out)
		return error_errno(err, "cannot write %s", path);

	bool ok = fprintf(out, "%s\n", text) > 0;
	if (fclose(out) == 0 && ok)
		return 0;
	int r = error_errno(err, "cannot write %s", path);
	unlink(path);
	return r;
}

/* The config goes first, so that a run which is interrupted leaves a folder that the next may overwrite. */
static int write_folder(const char *folder, bool is_adapter, json_object *config, const struct tensor_plan *plan,
			uint64_t *ret_bytes, struct error *err)
{
	char *config_path = path_join(folder, is_adapter ? ADAPTER_CONFIG_FILE : CONFIG_FILE);
	char *weights_path = path_join(folder, is_adapter ? ADAPTER_WEIGHTS_FILE : WEIGHTS_FILE);
	int r = config && config_path && weights_path ? 0 : error_no_memory(err);

	json_add(config, MARK_KEY, NULL); /* null, since an adapter with an unknown option turned on is refused */
	if (r == 0)
		r = clear_folder(folder, config_path, weights_path, err);
	if (r == 0)
		r = write_config(config_path, config, err);
	if (r == 0 && (r = tensor_plan_write(plan, weights_path, NULL, ret_bytes, err)) < 0)
		unlink(config_path);
	free(config_path);
	free(weights_path);
	return r;
}

static int write_adapter(const char *folder, uint32_t rank, const struct tensor_plan *plan, uint64_t *ret_bytes,
			 struct error *err)
{
	json_object *config = json_object_new_object();

	json_add_text(config, "peft_type", "LORA");
	json_add_count(config, "r", rank);
	json_add_count(config, "lora_alpha", rank);

	int r = write_folder(folder, true, config, plan, ret_bytes, err);
	json_object_put(config);
	return r;
}

/* Makes the config.json of the options' shape, which the loader's own parser then judges. Release *ret_json whatever
 * the result. */
static int make_config(const struct synth_options *options, const struct synth_format *format, struct model_config *ret,
		       struct storage *storage, json_object **ret_json, struct error *err)
{
	struct synth_shape shape;

	int r = synth_shape_parse(options->shape, &shape, err);
	if (r != 0)
		return r;
	*ret_json = synth_config(&shape, format, options->layers);
	r = *ret_json ? model_config_parse(ret, storage, *ret_json, err) : error_no_memory(err);
	if (r < 0)
		error_prefix(err, "shape %s", options->shape);
	return r;
}

static int synth_folder(const char *folder, const struct synth_options *options, struct tensor_plan *plan,
			struct synth_result *ret, struct error *err)
{
	const uint32_t rank = options->lora_rank;
	const struct synth_format *format;
	struct model_config config;
	struct storage storage = { 0 };
	json_object *json = NULL;
	struct gguf_mix mix;

	int r = synth_format_find(options->format, &format, err);
	if (r < 0 && gguf_mix_find(options->format, &mix, NULL) == 0)
		return error_set(err, -EINVAL, "%s is a format of GGUF; name a file that ends in " GGUF_SUFFIX,
				 mix.name);
	if (r != 0)
		return r;
	if (rank && format->quantization)
		return error_set(err, -EINVAL, "an adapter is bf16, f16 or f32, and fits the model in any format");

	r = make_config(options, format, &config, &storage, &json, err);
	if (r == 0)
		r = synth_tensors(plan, &config, storage.schemes.count ? storage.schemes.items : NULL, format->dtype,
				  rank, err);
	if (r == 0) {
		*ret = (struct synth_result){ config.family.model_types[0], format->name, config.layer };
		r = rank ? write_adapter(folder, rank, plan, &ret->bytes, err)
			 : write_folder(folder, false, json, plan, &ret->bytes, err);
	}
	schemes_free(&storage.schemes);
	json_object_put(json);
	return r;
}

/* A file that was cut short, by a run that was interrupted, still shows its keys. */
static int clear_gguf(const char *path, struct error *err)
{
	const char *slash = strrchr(path, '/');
	struct gguf_header header = { 0 };
	char folder[PATH_MAX];
	struct stat status;

	snprintf(folder, sizeof folder, "%.*s", slash ? (int)(slash - path) : 0, slash ? path : "");
	if (lstat(path, &status) < 0)
		return make_folder(folder, err);

	gguf_header_read(&header, path, NULL);
	const bool marked = json_object_object_get_ex(header.keys, MARK_KEY, NULL);
	gguf_header_close(&header);
	if (!marked)
		return error_set(err, -EEXIST, "%s exists, and moectl synth did not make it; choose another name",
				 path);
	return unlink(path) < 0 ? error_errno(err, "cannot replace %s", path) : 0;
}

static int write_gguf(const char *path, struct model_config *config, const struct gguf_mix *mix,
		      struct tensor_plan *plan, uint64_t *ret_bytes, struct error *err)
{
	json_object *keys = json_object_new_object();

	int r = json_add(keys, MARK_KEY ".version", json_object_new_string(MOED_VERSION)) ? 0 : error_no_memory(err);
	if (r == 0)
		r = gguf_convert_config(config, keys, err);
	if (r == 0)
		r = synth_gguf_tensors(plan, config, mix, err);
	if (r == 0)
		r = clear_gguf(path, err);
	if (r == 0)
		r = tensor_plan_write(plan, path, keys, ret_bytes, err);
	json_object_put(keys);
	return r;
}

static int synth_gguf(const char *path, const struct synth_options *options, struct tensor_plan *plan,
		      struct synth_result *ret, struct error *err)
{
	static const struct synth_format plain = { "f32", DTYPE_F32 };
	struct model_config config;
	json_object *json = NULL;
	struct gguf_mix mix;

	if (options->lora_rank)
		return error_set(err, -EINVAL, "an adapter is a PEFT folder, even for a GGUF model");

	int r = gguf_mix_find(options->format, &mix, err);
	if (r == 0)
		r = make_config(options, &plain, &config, &(struct storage){ 0 }, &json, err);
	json_object_put(json);
	if (r != 0)
		return r;
	*ret = (struct synth_result){ config.family.model_types[0], mix.name, config.layer };
	return write_gguf(path, &config, &mix, plan, &ret->bytes, err);
}

int synth_write(const char *path, const struct synth_options *options, struct synth_result *ret, struct error *err)
{
	struct tensor_plan *plan = tensor_plan_new(options->seed);

	if (!plan)
		return error_no_memory(err);

	int r = (is_gguf_file(path) ? synth_gguf : synth_folder)(path, options, plan, ret, err);
	tensor_plan_free(plan);
	return r;
}
