#include "daemon/buffers/resource.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/util.h"
#include "daemon/buffers/memfd.h"

/* ---- Opening and closing, on a pool thread ---- */

static uint64_t piece_size(const struct device *device)
{
	return device->host_piece_bytes ? device->host_piece_bytes : UINT64_MAX;
}

static int map_memfd(struct client_resource *resource, struct resource_source *source, struct error *err)
{
	int fd = source->client_fd >= 0 ? source->client_fd : memfd_make(source->size, err);
	if (fd < 0)
		return fd;

	void *data = mmap(NULL, source->size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	int r = data == MAP_FAILED ? error_errno(err, "cannot map the buffer for reading and writing") : 0;
	if (r == 0)
		resource->mapping = data;
	if (fd == source->client_fd)
		close(fd);
	else
		source->new_fd = fd;
	source->client_fd = -1;
	return r;
}

static int share_next_piece(struct client_resource *resource, struct device *device, struct error *err)
{
	const uint64_t done = resource->shared_bytes, size = MIN(resource->size - done, piece_size(device));
	struct memory piece;

	int r = device->ops->share_host(device, (char *)resource->mapping + done, size, &piece, err);
	if (r < 0)
		return r;
	if (done == 0)
		resource->memory = piece;
	resource->shared_bytes = resource->memory.size = done + size;
	return resource->shared_bytes < resource->size;
}

static void release_last_piece(struct client_resource *resource, struct device *device)
{
	const uint64_t end = resource->shared_bytes, start = (end - 1) / piece_size(device) * piece_size(device);
	const struct memory piece = { resource->memory.address + start, end - start, MEMORY_HOST,
				      (char *)resource->mapping + start };

	device->ops->release(device, &piece);
	resource->shared_bytes = start;
}

int resource_open_step(struct client_resource *resource, struct resource_source *source, struct error *err)
{
	struct device *device = resource->table->pool->device;

	if (source->kind == RESOURCE_IPC_BUFFER)
		return device->ops->import_ipc(device, source->handle, source->offset, source->size, &resource->memory,
					       err);
	if (source->kind == RESOURCE_VMM_BUFFER)
		return device->ops->create_vmm(device, source->size, &resource->memory, &source->new_fd, err);
	if (source->kind == RESOURCE_EVENT)
		return device->ops->event_open(device, source->handle, &resource->event, err);

	int r = resource->mapping ? 0 : map_memfd(resource, source, err);
	return r < 0 ? r : share_next_piece(resource, device, err);
}

/* A host buffer needs one step for each piece. */
static void close_step(uv_work_t *work)
{
	struct client_resource *resource = work->data;
	struct device *device = resource->table->pool->device;

	if (resource->event)
		device->ops->event_close(device, resource->event);
	else if (resource->shared_bytes)
		release_last_piece(resource, device);
	else if (resource->memory.size)
		device->ops->release(device, &resource->memory);
	if (resource->mapping && !resource->shared_bytes)
		munmap(resource->mapping, resource->size);
}

/* ---- References ---- */

struct client_resource *resource_new(struct resource_table *table, const struct resource_source *source)
{
	struct client_resource *resource = malloc(sizeof *resource);

	if (resource)
		*resource =
			(struct client_resource){ table, .kind = source->kind, .size = source->size, .references = 1 };
	return resource;
}

static void count_buffer(const struct client_resource *resource, int change)
{
	struct stats *stats = resource->table->pool->stats;
	uint64_t *bytes = resource->kind == RESOURCE_HOST_BUFFER ? &stats->host_buffer_bytes : &stats->gpu_buffer_bytes;

	if (resource->event || !resource->id)
		return;
	stats->buffers += (uint64_t)change;
	*bytes += (uint64_t)change * resource->memory.size;
}

static void resource_free(struct client_resource *resource)
{
	count_buffer(resource, -1);
	resource->table->on_closed(resource);
	free(resource);
}

static void on_step_done(uv_work_t *work, int status);

static void close_first(struct resource_pool *pool)
{
	pool->progress.begun++;
	pool->work.data = TAILQ_FIRST(&pool->closing);
	uv_queue_work(pool->loop, &pool->work, close_step, on_step_done);
}

static void on_step_done(uv_work_t *work, int status)
{
	struct resource_pool *pool = container_of(work, struct resource_pool, work);
	struct client_resource *resource = work->data;

	pool->progress.ended++;
	TAILQ_REMOVE(&pool->closing, resource, link);
	if (resource->shared_bytes)
		TAILQ_INSERT_TAIL(&pool->closing, resource, link);
	else
		resource_free(resource);
	if (!TAILQ_EMPTY(&pool->closing))
		close_first(pool);
}

struct client_resource *resource_get(struct client_resource *resource)
{
	if (resource)
		resource->references++;
	return resource;
}

void resource_put(struct client_resource *resource)
{
	if (!resource || --resource->references)
		return;

	if (!resource->event && !resource->mapping && !resource->memory.size) { /* it was never opened */
		resource_free(resource);
		return;
	}

	struct resource_pool *pool = resource->table->pool;
	TAILQ_INSERT_TAIL(&pool->closing, resource, link);
	if (TAILQ_FIRST(&pool->closing) == resource)
		close_first(pool);
}

void resource_pool_init(struct resource_pool *pool, uv_loop_t *loop, struct device *device, struct stats *stats,
			struct watchdog *watchdog)
{
	*pool = (struct resource_pool){ loop, device, stats };
	TAILQ_INIT(&pool->closing);
	watchdog_watch(watchdog, &pool->progress, "the closing of a buffer or event");
}

/* ---- Tables ---- */

void resource_table_init(struct resource_table *table, struct resource_pool *pool,
			 void (*on_closed)(const struct client_resource *resource))
{
	*table = (struct resource_table){ pool, on_closed };
	TAILQ_INIT(&table->published);
}

void resource_publish(struct client_resource *resource)
{
	resource->id = ++resource->table->last_id;
	TAILQ_INSERT_TAIL(&resource->table->published, resource, link);
	count_buffer(resource, 1);
}

struct client_resource *resource_find(const struct resource_table *table, uint64_t id)
{
	struct client_resource *resource;

	TAILQ_FOREACH (resource, &table->published, link)
		if (resource->id == id)
			break;
	return resource;
}

void resource_remove(struct client_resource *resource)
{
	TAILQ_REMOVE(&resource->table->published, resource, link);
	resource_put(resource);
}

void resource_table_clear(struct resource_table *table)
{
	for (struct client_resource *resource = TAILQ_FIRST(&table->published), *next; resource; resource = next) {
		next = TAILQ_NEXT(resource, link);
		resource_remove(resource);
	}
}
