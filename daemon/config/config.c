#include "daemon/config/config.h"

#include <getopt.h>

#include "daemon/config/file.h"
#include "daemon/config/settings.h"
#include "proto/paths.h"

#define FIRST_FLAG_VALUE 256 /* what getopt returns for the first flag: above every character */

static int apply_flag(const struct setting *setting, const char *text, struct config *config, struct error *err)
{
	int r = setting_apply(setting, text, NULL, config, err);

	if (r < 0)
		error_prefix(err, "--%s %.200s", setting->name, text);
	return r;
}

static int apply_arguments(struct config *config, struct error *err)
{
	struct option options[N_SETTINGS + 1] = { 0 };
	char **argv = config->argv;
	int r = 0, found;

	/* Distinct values make getopt refuse an abbreviation that fits two options. */
	for (int i = 0; i < N_SETTINGS; i++)
		options[i] = (struct option){ settings[i].name, settings[i].value != NULL, NULL, FIRST_FLAG_VALUE + i };

	optind = 0;
	for (int at = 1; r == 0 && (found = getopt_long(config->argc, argv, "+:h", options, NULL)) != -1; at = optind) {
		if (found == 'h')
			config->help = true;
		else if (found == ':')
			r = error_set(err, -EINVAL, "%s needs a value", argv[at]);
		else if (found < FIRST_FLAG_VALUE)
			r = error_set(err, -EINVAL, "unknown option %s", argv[at]);
		else
			r = apply_flag(&settings[found - FIRST_FLAG_VALUE], optarg ? optarg : "yes", config, err);
	}
	if (r == 0 && optind < config->argc)
		r = error_set(err, -EINVAL, "unexpected argument '%s'; a checkpoint goes after --model", argv[optind]);
	if (r < 0)
		error_append(err, " (see moed --help)");
	return r;
}

static int apply_all(struct config *config, const char *file, int argc, char **argv, struct error *err)
{
	int r = 0;

	*config = (struct config){ argc, argv };
	for (const struct setting *s = settings; s < settings + N_SETTINGS && r == 0; s++)
		if (s->initial)
			r = apply_flag(s, s->initial, config, err);
	if (r == 0 && file)
		r = config_file_apply(file, config, err);
	return r < 0 ? r : apply_arguments(config, err);
}

static int check_parallel(const struct config *config, struct error *err)
{
	const bool placed = config->place.layers.count || config->place.has_rest;

	if (!config->parallel && (config->tensor_ranks || *config->placement))
		return error_set(err, -EINVAL, "--%s needs --parallel",
				 config->tensor_ranks ? "tensor-ranks" : "placement");
	if (config->parallel && (placed || config->gpu_memory.bytes || config->gpu_memory.percent > 0))
		return error_set(err, -EINVAL,
				 "--%s does not go with --parallel, which spreads every layer over the ranks",
				 placed ? "place" : "gpu-memory");
	return 0;
}

/* The flags win over the file, but it is one of them that names it. So they are read twice. */
int config_read(struct config *config, int argc, char **argv, struct error *err)
{
	char file[PATH_MAX];

	int r = apply_all(config, NULL, argc, argv, err);
	if (r < 0 || config->help || config->version)
		return r;

	bool by_default = config->check && !*config->file && config->sources.count == 0;
	snprintf(file, sizeof file, "%s", by_default ? CONFIG_DEFAULT_FILE : config->file);
	if (*file) {
		config_free(config);
		r = apply_all(config, file, argc, argv, err);
		memcpy(config->file, file, sizeof file);
	}
	if (r == 0 && !*file && config->sources.count == 0)
		return error_set(err, -EINVAL,
				 "there is nothing to serve: give --model DIR or --config FILE (see moed --help)");
	source_list_foreach (entry, &config->sources)
		if (r == 0 && !*entry->model)
			r = error_set(err, -EINVAL, "the adapter %s has no model", entry->source.name);
	return r < 0 ? r : check_parallel(config, err);
}

void config_free(struct config *config)
{
	source_list_free(&config->sources);
}

uint32_t layer_ranges_find(const struct layer_ranges *ranges, uint32_t layer)
{
	uint32_t i = 0;

	while (i < ranges->count && (layer < ranges->items[i].first || layer > ranges->items[i].last))
		i++;
	return i;
}

struct backend_options config_backend_options(const struct config *config, uint32_t ordinal)
{
	return (struct backend_options){
		.max_rows = config->max_batch_tokens,
		.threads = config->threads,
		.isa = *config->cpu_kernels ? config->cpu_kernels : NULL,
		.self_check = true,
		.ordinal = ordinal,
		.tactic = config->tactic,
	};
}

struct device_choice config_device_of(const struct config *config, uint32_t layer)
{
	const struct placement *place = &config->place;
	const uint32_t range = layer_ranges_find(&place->layers, layer);

	return range < place->layers.count ? place->of_range[range] : place->has_rest ? place->rest : config->device;
}

const char *config_socket(const struct config *config)
{
	return client_socket_path(*config->socket ? config->socket : NULL);
}

const char *config_next_fixed_change(const struct config *running, const struct config *wanted, size_t *cursor)
{
	while (*cursor < N_SETTINGS) {
		const struct setting *s = &settings[(*cursor)++];

		if (s->kind == SETTING_FIXED &&
		    memcmp((const char *)running + s->offset, (const char *)wanted + s->offset, s->size) != 0)
			return s->name;
	}
	return NULL;
}

void config_adopt(struct config *running, struct config *wanted)
{
	for (const struct setting *s = settings; s < settings + N_SETTINGS; s++)
		if (s->kind == SETTING_LIVE)
			memcpy((char *)running + s->offset, (const char *)wanted + s->offset, s->size);
	source_list_free(&running->sources);
	running->sources = wanted->sources;
	wanted->sources = (struct source_list){ 0 };
}

static void print_settings(FILE *out, const char *heading, unsigned kinds)
{
	fprintf(out, "\n%s:\n", heading);
	for (const struct setting *s = settings; s < settings + N_SETTINGS; s++) {
		if (!(kinds >> s->kind & 1))
			continue;

		int width = fprintf(out, "  --%s %s", s->name, s->value ? s->value : "");
		fprintf(out, "%*s%s", 28 - width, "", s->help);
		if (s->initial)
			fprintf(out, " (default %s)", s->initial);
		fputc('\n', out);
	}
}

void config_print_help(FILE *out)
{
	fputs("Usage: moed [--config FILE] [--model [NAME=]PATH]... [OPTION...]\n\n"
	      "Serves the Mixture-of-Experts layers of checkpoints to other processes.\n"
	      "The file has a line NAME = VALUE for each option, and flags win over it.\n",
	      out);
	print_settings(out, "Options that a reload changes", 1u << SETTING_LIST | 1u << SETTING_LIVE);
	print_settings(out, "Options that need a restart", 1u << SETTING_FIXED);
	print_settings(out, "Only on the command line", 1u << SETTING_FLAG_ONLY);
}
