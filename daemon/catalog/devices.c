#include "daemon/catalog/devices.h"

#include "common/log.h"
#include "common/nvidia.h"
#include "daemon/ranks/ranks.h"

/* Of a GPU's free memory, unless --gpu-memory is given. The rest is for clients' attention and caches. */
#define DEFAULT_FILL_PERCENT 75

static bool is_gpu(struct device_choice name)
{
	return name.kind == DEVICE_CUDA;
}

size_t devices_find(const struct devices *devices, struct device_choice name)
{
	size_t i = 0;

	while (name.kind != DEVICE_AUTO && !devices->link && i < devices->count &&
	       memcmp(&devices->items[i].name, &name, sizeof name) != 0)
		i++;
	return i;
}

static int set_budget(struct served_device *device, struct memory_share share, struct error *err)
{
	uint64_t room;

	int r = device->backend->ops->free_memory(device->backend, &room, err);
	if (r < 0)
		return r;

	const double percent = share.percent > 0 ? share.percent : DEFAULT_FILL_PERCENT;
	device->fill_to = share.bytes ? share.bytes : (uint64_t)((double)room * percent / 100);
	if (share.bytes || share.percent > 0)
		device->budget = device->fill_to;
	return 0;
}

/* Takes over the back end. */
static int add_backend(struct devices *devices, struct backend *backend, struct device_choice name, struct error *err)
{
	struct served_device *device = &devices->items[devices->count++];

	*device = (struct served_device){ backend, .name = name, UINT64_MAX, UINT64_MAX };

	int r = backend->ops->open_context(backend, &device->context, err);
	if (r < 0 || device == devices->items)
		return r;
	backend->time_sliced = false; /* Clients do their own work on the home device. */
	return staging_create(devices_home(devices), backend->device, &device->staging, err);
}

static int add_device(struct devices *devices, const struct config *config, struct device_choice name,
		      struct error *err)
{
	struct backend_options options = config_backend_options(config, name.ordinal);
	struct backend *backend;

	/* Of the GPUs only home lends its weights, since a prepared call's buffers are there. */
	options.share_weights =
		is_gpu(name) ? config->direct == DIRECT_ALL && devices->count == 0 : config->direct != DIRECT_NONE;
	if (devices_find(devices, name) < devices->count)
		return 0;
	if (devices->count == MAX_DEVICES)
		return error_set(err, -E2BIG, "--place: more than %d devices", MAX_DEVICES);

	int r = (is_gpu(name) ? cuda_backend_open : cpu_backend_open)(&options, &backend, err);
	if (r < 0)
		return r;
	log_info("using %s: %s", backend->device->name, backend->description);
	r = add_backend(devices, backend, name, err);
	return r == 0 && is_gpu(name) ? set_budget(&devices->items[devices->count - 1], config->gpu_memory, err) : r;
}

/* In the order in which they may become home. */
static size_t list_names(const struct config *config, struct device_choice *out)
{
	const struct placement *place = &config->place;
	size_t n = 1 + place->layers.count;

	out[0] = config->device;
	memcpy(out + 1, place->of_range, place->layers.count * sizeof *out);
	out[n] = place->rest;
	return n + place->has_rest;
}

static int open_all(struct devices *devices, const struct config *config, struct error *err)
{
	struct device_choice names[CONFIG_MAX_LAYER_RANGES + 2];
	const size_t n = list_names(config, names);
	bool any_auto = false, any_cpu = false;
	int r = 0;

	for (size_t i = 0; i < n && r == 0; i++) {
		any_auto |= names[i].kind == DEVICE_AUTO;
		any_cpu |= !is_gpu(names[i]) && (i > 0 || !config->place.has_rest);
		r = is_gpu(names[i]) ? add_device(devices, config, names[i], err) : 0;
	}
	if (r == 0 && any_auto && devices->count == 0) {
		r = add_device(devices, config, (struct device_choice){ DEVICE_CUDA }, err);
		if (r == -ENODEV) {
			nvidia_log_fallback(err->message);
			r = 0;
		}
	}
	return r == 0 && any_cpu ? add_device(devices, config, (struct device_choice){ DEVICE_CPU }, err) : r;
}

static int open_sharded(struct devices *devices, const struct config *config, const struct rank_setup *ranks,
			struct error *err)
{
	struct backend *backend;

	int r = ranks_open_backend(ranks, config, &backend, err);
	if (r < 0)
		return r;
	log_info("using %s", backend->description);
	if (config->direct != DIRECT_NONE)
		log_warning("--direct has no effect with --parallel, since no process has the whole of a layer");
	devices->link = ranks->link;
	return add_backend(devices, backend, config->device, err);
}

int devices_open(struct devices *devices, const struct config *config, const struct rank_setup *ranks,
		 struct error *err)
{
	*devices = (struct devices){ 0 };

	int r = ranks ? open_sharded(devices, config, ranks, err) : open_all(devices, config, err);
	if (r < 0)
		devices_close(devices);
	return r;
}

void devices_close(struct devices *devices)
{
	while (devices->count) {
		struct served_device *device = &devices->items[--devices->count];

		staging_destroy(device->staging);
		backend_close(device->backend, device->context);
	}
}
