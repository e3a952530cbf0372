#include <stdlib.h>

#include "common/log.h"
#include "daemon/catalog/change.h"
#include "daemon/catalog/fit.h"
#include "daemon/loop/service.h"
#include "daemon/process.h"
#include "daemon/profiler/profiler.h"
#include "daemon/ranks/ranks.h"
#include "daemon/server.h"

#define EXIT_USAGE 2 /* systemd does not restart the service after this status */

static int serve_on(struct config *config, const struct rank_setup *ranks, const struct listeners *listeners,
		    struct error *err)
{
	struct devices devices;
	struct server server;

	int r = devices_open(&devices, config, ranks, err);
	if (r < 0)
		return r;
	r = server_open(&server, config, &devices, listeners, err);
	if (r == 0) {
		r = server_run(&server, err);
		server_close(&server);
	}
	process_exit_on_signal(r < 0 ? EXIT_FAILURE : EXIT_SUCCESS);
	devices_close(&devices);
	return r;
}

/* Listening comes first, so that a socket in use is found before minutes of loading. Early clients wait. */
static int serve(struct config *config, const struct rank_setup *ranks, struct error *err)
{
	struct listeners *listeners;

	int r = process_listen(config, &listeners, err);
	if (r == 0) {
		r = serve_on(config, ranks, listeners, err);
		listeners_close(listeners);
	}
	if (r < 0)
		service_failed(err);
	return r;
}

static int serve_as_rank(struct config *config, struct error *err)
{
	struct rank_setup setup;

	int r = ranks_join(config, &setup, err);
	if (r < 0)
		return r;
	r = link_transport(setup.link)->rank ? ranks_serve(&setup, err) : serve(config, &setup, err);
	link_close(setup.link);
	return r;
}

/* The check touches no socket and no device, so it is safe beside a running daemon. */
static int check(const struct config *config, struct error *err)
{
	struct change change = { .wanted = &config->sources };
	const struct adapter *adapter;
	const struct model *model;
	struct catalog empty;

	catalog_init(&empty, NULL);
	load_init(&change.load, NULL, config);

	int r = listeners_check(config, err);
	if (r == 0)
		r = change_prepare(&change, &empty, err);
	if (r < 0)
		return r;
	TAILQ_FOREACH (model, &change.load.loaded.models, link)
		printf("model %s: %zu MoE layers of %s\n", model->entry.source.name, model->n_layers,
		       model_config_family(model->config));
	TAILQ_FOREACH (adapter, &change.load.loaded.adapters, link)
		printf("adapter %s of %s: rank %u\n", adapter->entry.source.name, adapter->model->entry.source.name,
		       adapter->rank);

	const struct occupancy need = fit_need(&change.load.loaded, 0);
	printf("%s: no problem found; %s %.1f MB of weights\n", *config->file ? config->file : "the options",
	       config->sources.count ? "about" : "no model, so", (double)(need.weights + need.adapters) / 1e6);
	weight_set_clear(&change.load.loaded);
	return 0;
}

static int run(struct config *config, struct error *err)
{
	if (config->help) {
		config_print_help(stdout);
		return 0;
	}
	if (config->version) {
		puts("moed " MOED_VERSION);
		return 0;
	}
	log_set_level(config->log_level);
	process_raise_file_limit();
	if (config->check)
		return check(config, err);
	process_exit_on_signal(EXIT_SUCCESS);

	int r = log_start_writer(err);
	if (r < 0)
		return r;
	return config->parallel ? serve_as_rank(config, err) : serve(config, NULL, err);
}

int main(int argc, char **argv)
{
	struct config config;
	struct error err;
	int status = EXIT_SUCCESS;

	process_fill_standard_streams();
	if (argc == 2 && strcmp(argv[1], PROFILER_CHILD_FLAG) == 0)
		return profiler_child();
	if (config_read(&config, argc, argv, &err) < 0)
		status = EXIT_USAGE;
	else if (run(&config, &err) < 0)
		status = EXIT_FAILURE;
	if (status != EXIT_SUCCESS)
		log_error("%s", err.message);
	config_free(&config);
	log_flush();
	return status;
}
