#include "daemon/catalog/admin_queue.h"

#include <inttypes.h>
#include <malloc.h>

#include "common/log.h"
#include "daemon/server.h"

static void take_turn(uv_idle_t *idle);

/* Not at once: whoever dropped the last reference to a model may still be looking at it. */
static void turn_soon(struct steward *steward)
{
	if (!steward->busy)
		uv_idle_start(&steward->turn, take_turn);
}

static void on_unused(struct catalog *catalog)
{
	turn_soon(&container_of(catalog, struct server, catalog)->steward);
}

static void enqueue(struct steward *steward, struct order *order)
{
	TAILQ_INSERT_TAIL(&steward->queue, order, link);
	turn_soon(steward);
}

/* A NULL failure stands for success. */
static void answer(struct order *order, const struct error *failure)
{
	struct connection *connection = order->connection;
	Moe__Document document = MOE__DOCUMENT__INIT;

	if (connection) {
		document.json = order->summary;
		if (failure)
			connection_refuse(connection, order->id, failure);
		else
			connection_reply(connection, REPLY(order->id, DOCUMENT, document, &document));
		quota_give_back(connection, QUOTA_ORDERS, 1);
		connection_settle(connection);
		connection_put(connection);
	}
	order_free(order);
}

/* ---- Freeing ---- */

/* On a pool thread. */
static void sweep(uv_work_t *work)
{
	weight_set_clear(&container_of(work, struct steward, work)->unused);
	malloc_trim(0);
}

static void on_swept(uv_work_t *work, int status)
{
	struct steward *steward = container_of(work, struct steward, work);

	for (size_t i = 0; i < steward->server->devices->count; i++) {
		struct occupancy *used = &steward->server->devices->items[i].used;

		used->weights -= steward->wasted[i].weights;
		used->adapters -= steward->wasted[i].adapters;
	}
	allowances_follow_weights(steward->server->allowances, steward->server->config, steward->server->devices);
	for (struct order *order = TAILQ_FIRST(&steward->unloads), *next; order; order = next) {
		next = TAILQ_NEXT(order, link);
		if (order->serial == 0) {
			TAILQ_REMOVE(&steward->unloads, order, link);
			answer(order, NULL);
		}
	}
	steward->busy = false;
	turn_soon(steward);
}

/* Marks the unload that waits for it. */
static void write_off(struct steward *steward, const struct catalog_entry *entry)
{
	struct order *order;

	TAILQ_FOREACH (order, &steward->unloads, link)
		if (order->serial == entry->serial)
			order->serial = 0;
}

static void start_sweep(struct steward *steward, struct weight_set *unused)
{
	struct adapter *adapter;
	struct model *model;

	weight_set_tally(unused, memset(steward->wasted, 0, sizeof steward->wasted));
	TAILQ_FOREACH (adapter, &unused->adapters, link)
		write_off(steward, &adapter->entry);
	TAILQ_FOREACH (model, &unused->models, link) {
		write_off(steward, &model->entry);
		sched_remove_model(&steward->server->dispatcher.sched, &model->lane);
	}
	TAILQ_CONCAT(&steward->unused.adapters, &unused->adapters, link);
	TAILQ_CONCAT(&steward->unused.models, &unused->models, link);
	uv_queue_work(&steward->server->loop, &steward->work, sweep, on_swept);
}

/* ---- Orders ---- */

/* On a pool thread. A checkpoint's headers take far more of the heap than the daemon otherwise does. */
static void prepare(uv_work_t *work)
{
	struct steward *steward = container_of(work, struct steward, work);

	order_prepare(steward->running, steward->server->config, &steward->server->catalog);
	malloc_trim(0);
}

static void adopt_config(struct server *server, struct config *wanted)
{
	const char *option;

	for (size_t at = 0; (option = config_next_fixed_change(server->config, wanted, &at));)
		log_warning("the option %s changes only with a restart", option);
	log_info("reloaded");
	config_adopt(server->config, wanted);
	log_set_level(server->config->log_level);
	server->stats.load_balance_alpha = server->config->load_balance_alpha;
}

static void commit(struct server *server, struct order *order)
{
	const struct weight_set *set = &order->change.load.loaded;
	struct occupancy added[MAX_DEVICES] = { 0 };
	struct model *model;

	weight_set_tally(set, added);
	for (size_t i = 0; i < server->devices->count; i++) {
		server->devices->items[i].used.weights += added[i].weights;
		server->devices->items[i].used.adapters += added[i].adapters;
	}
	TAILQ_FOREACH (model, &set->models, link)
		dispatcher_add_model(&server->dispatcher, model);
	change_commit(&order->change, &server->catalog);
	if (order->kind == ORDER_RELOAD)
		adopt_config(server, &order->config);
}

/* An order that was cancelled too late to stop it is committed, and answered with success. */
static void on_prepared(uv_work_t *work, int status)
{
	struct steward *steward = container_of(work, struct steward, work);
	struct server *server = steward->server;
	struct order *order = steward->running;
	const struct error *failure = order->error.code == 0				? NULL
				      : order->abort && order->error.code == -ECANCELED ? order->abort
											: &order->error;

	steward->running = NULL;
	steward->busy = false;
	turn_soon(steward);
	for (struct device *device = server->devices->items; device < server->devices->items + server->devices->count;
	     device++)
		device->used.scratch = device->backend->scratch_bytes;
	if (!failure)
		commit(server, order);
	allowances_follow_weights(server->allowances, server->config, server->devices);

	if (order->kind == ORDER_START) {
		server_started(server, failure);
	} else {
		++*(failure ? &server->stats.changes_failed : &server->stats.changes_made);
		if (failure)
			log_error("%s; nothing has changed", failure->message);
		server_check_device(server, &order->error);
		service_announce(server, order->kind == ORDER_RELOAD ? failure : NULL);
	}
	if (!failure && order->kind == ORDER_UNLOAD)
		TAILQ_INSERT_TAIL(&steward->unloads, order, link);
	else
		answer(order, failure);
}

static void take_turn(uv_idle_t *idle)
{
	struct steward *steward = container_of(idle, struct steward, turn);
	struct weight_set *unused = &steward->server->catalog.unused;

	uv_idle_stop(idle);
	if (!TAILQ_EMPTY(&unused->models) || !TAILQ_EMPTY(&unused->adapters)) {
		steward->busy = true;
		start_sweep(steward, unused);
	} else if ((steward->running = TAILQ_FIRST(&steward->queue))) {
		steward->busy = true;
		TAILQ_REMOVE(&steward->queue, steward->running, link);
		if (steward->running->kind == ORDER_RELOAD)
			service_reloading();
		uv_queue_work(&steward->server->loop, &steward->work, prepare, on_prepared);
	}
}

int steward_start(struct steward *steward, struct error *err)
{
	struct order *order = order_new(ORDER_START, steward->server->devices);

	if (!order)
		return error_no_memory(err);
	enqueue(steward, order);
	return 0;
}

void steward_reload(struct steward *steward)
{
	struct order *order = TAILQ_LAST(&steward->queue, orders);

	if (order && order->kind == ORDER_RELOAD && !order->connection)
		return; /* that has yet to read the file */
	order = order_new(ORDER_RELOAD, steward->server->devices);
	if (order)
		enqueue(steward, order);
	else
		log_error("cannot reload: out of memory");
}

int steward_command(struct connection *connection, const Moe__Command *command, struct error *err)
{
	struct server *server = connection->server;
	struct order *order;

	if (!connection->admin)
		return error_set(err, -EPERM, "only the admin socket can change what is served");
	int r = quota_check(connection, QUOTA_ORDERS, 1, err);
	if (r == 0)
		r = order_from_command(command, server->devices, &order, err);
	if (r != 0)
		return r;
	log_debug("client %" PRIu64 " (%s, uid %u) orders a change", connection->id, connection->name,
		  (unsigned)connection->uid);
	order->connection = connection_get(connection);
	quota_take(connection, QUOTA_ORDERS, 1);
	connection_owe(connection);
	enqueue(&server->steward, order);
	return 0;
}

static bool is_meant(const struct order *order, const struct connection *connection, uint64_t id)
{
	return !connection || (order->connection == connection && (!id || order->id == id));
}

static void answer_meant(struct orders *orders, const struct connection *connection, uint64_t id,
			 const struct error *failure)
{
	for (struct order *order = TAILQ_FIRST(orders), *next; order; order = next) {
		next = TAILQ_NEXT(order, link);
		if (is_meant(order, connection, id)) {
			TAILQ_REMOVE(orders, order, link);
			answer(order, failure);
		}
	}
}

/* An unload that is waiting has happened, so it only stops waiting. */
void steward_cancel(struct steward *steward, const struct connection *connection, uint64_t id,
		    const struct error *reason)
{
	if (steward->running && is_meant(steward->running, connection, id)) {
		steward->running->abort = reason;
		steward->running->change.load.cancelled = true;
	}
	answer_meant(&steward->queue, connection, id, reason);
	answer_meant(&steward->unloads, connection, id, NULL);
}

void steward_init(struct steward *steward, struct server *server)
{
	steward->server = server;
	TAILQ_INIT(&steward->queue);
	TAILQ_INIT(&steward->unloads);
	weight_set_init(&steward->unused);
	catalog_init(&server->catalog, on_unused);
	uv_idle_init(&server->loop, &steward->turn);
}

void steward_destroy(struct steward *steward)
{
	struct catalog *catalog = &steward->server->catalog;

	steward->busy = true; /* for good */
	while (!TAILQ_EMPTY(&catalog->models))
		catalog_remove_model(catalog, TAILQ_FIRST(&catalog->models));
	weight_set_clear(&catalog->unused);
}
