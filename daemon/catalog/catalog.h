/* The catalog lists the models and adapters that are served, whose weights are resident in a back end.
 *
 * Only the event loop changes the lists of a catalog, and never while a load runs, so a load may read them. The
 * exceptions are a model's `uploads` and `adapter_buckets`, since a client may leave at any time. */
#pragma once

#include "checkpoint/checkpoint.h"
#include "daemon/catalog/devices.h"
#include "daemon/sched/sched.h"
#include "daemon/telemetry/layer_meter.h"
#include "daemon/telemetry/outcome.h"

#define CATALOG_MAX_MODELS 64
#define CATALOG_MAX_ADAPTERS 1024
#define ADAPTER_BUCKETS 509

struct layer {
	struct model *model;
	uint32_t number;
	char format[32];
	bool rounds_activations;
	uint64_t fingerprint, identity, experts_digest;
	struct activation activation;
	bool weighs_inputs;

	size_t device; /* an index into struct devices */
	bool may_move; /* a load may move it from the first device to the CPU if it does not fit */
	struct backend *backend;
	struct backend_layer *weights;
	struct backend_need need;
	struct tactic_choice tactics; /* applies if the back end has a choice; only loads and tunings touch it */
	struct sched_queue queue;
	struct layer_meter meter;
};

static inline struct layer *layer_of(const struct sched_batch *batch)
{
	return container_of(batch->queue, struct layer, queue);
}

/* An entry is what models and adapters have in common. */
struct catalog_entry {
	struct source source;
	uint64_t files_hash; /* changes if its files do; taken when they were opened */
	uint64_t bytes;
	uint64_t serial;     /* identifies this copy of the weights, and is never reused */
	uint64_t handle;     /* is how clients name it; a reload of equal weights keeps the handle */
	unsigned references; /* one for the catalog, one for each request, and one for each adapter of a model */
};

struct adapter;

/* A client, as the owner of the adapters that it uploads. It must last until they are all unused. */
struct adapter_owner {
	void (*on_unused)(struct adapter_owner *owner, const struct adapter *adapter);
};

struct adapter {
	struct catalog_entry entry;
	TAILQ_ENTRY(adapter) link;
	LIST_ENTRY(adapter) bucket_link;
	struct model *model;
	struct adapter_owner *owner; /* is NULL unless it was uploaded; then nobody else can name it */
	uint32_t rank;		     /* the largest rank of its updates */
	uint64_t layer_estimate;     /* about how many bytes it takes in each layer */
	uint64_t fingerprint, identity;

	/* Names a module that the adapter updates but back ends do not apply, such as the router, or is empty.
	 * A client that holds such modules can still run the experts. */
	char unapplied[128];
	struct backend_adapter *parts[]; /* one for each of the model's layers; NULL where it changes nothing */
};

TAILQ_HEAD(adapters, adapter);

struct model {
	struct catalog_entry entry;
	TAILQ_ENTRY(model) link;
	struct model_config *config; /* is a copy, so that loading an adapter needs none of the model's files */
	struct load_options options;
	struct layer *layers; /* by ascending number */
	size_t n_layers;
	struct adapters adapters, uploads; /* those that the operator has loaded, and those that have an owner */
	LIST_HEAD(, adapter)
	adapter_buckets[ADAPTER_BUCKETS]; /* hash the adapters by handle, since a request may name hundreds */

	struct sched_model lanes[MAX_DEVICES]; /* its state in the scheduler of each device that has layers of it */
	uint64_t outcomes[N_OUTCOMES];	       /* count the requests for a model of this name */
	struct meter meter;		       /* records their work likewise, but not those in flight */
};

TAILQ_HEAD(models, model);

/* A weight set holds models and adapters that are not served yet, or no longer. */
struct weight_set {
	struct models models;
	struct adapters adapters;
};

void weight_set_init(struct weight_set *set);

/* Frees everything in the set, which may block in a back end. */
void weight_set_clear(struct weight_set *set);

/* Adds the bytes that the set holds on each device to that device's sum. */
void weight_set_tally(const struct weight_set *set, struct occupancy sums[MAX_DEVICES]);

struct catalog {
	struct models models;
	uint64_t last_serial;

	/* Whatever loses its last reference moves here, and on_unused() is called. */
	struct weight_set unused;
	void (*on_unused)(struct catalog *catalog);

	/* Unless it is NULL, this is called for each model and adapter as it stops being served. */
	void (*on_removed)(struct catalog *catalog, const struct catalog_entry *entry);
};

void catalog_init(struct catalog *catalog, void (*on_unused)(struct catalog *catalog));

/* Moves all of a set into the catalog. A new model or adapter replaces any that has the same name, and takes over its
 * handle if no client could tell the two apart. Calls on that handle then go on to the new copy. An uploaded adapter
 * replaces only one whose handle it has been given. */
void catalog_add(struct catalog *catalog, struct weight_set *set);

/* The handle of what is removed becomes stale, unless it was passed on. A model takes its adapters with it. */
void catalog_remove_model(struct catalog *catalog, struct model *model);
void catalog_remove_adapter(struct catalog *catalog, struct adapter *adapter);
void catalog_remove_uploads(struct catalog *catalog, const struct adapter_owner *owner);

/* These drop a reference, and accept NULL. */
void catalog_put_model(struct catalog *catalog, struct model *model);
void catalog_put_adapter(struct catalog *catalog, struct adapter *adapter);

/* These return NULL if nothing has that name. */
struct model *models_find(const struct models *models, const char *name);
struct adapter *adapters_find(const struct adapters *adapters, const char *name);

/* An empty name selects the only model. */
int catalog_find_name(const struct catalog *catalog, const char *name, struct model **ret, struct error *err);
int catalog_find_handle(const struct catalog *catalog, uint64_t handle, struct model **ret, struct error *err);

int model_find_layer(struct model *model, uint64_t number, struct layer **ret, struct error *err);
int model_find_adapter_name(struct model *model, const char *name, struct adapter **ret, struct error *err);

/* To `asker`, another client's adapter looks like one that does not exist. */
int model_find_adapter_handle(struct model *model, uint64_t handle, const struct adapter_owner *asker,
			      struct adapter **ret, struct error *err);

/* Returns what the model's --activations means for its checkpoint. */
enum layer_mode model_layer_mode(const struct model *model);
