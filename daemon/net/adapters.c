#include "daemon/net/adapters.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/text.h"
#include "daemon/buffers/memfd.h"
#include "daemon/net/closer.h"
#include "daemon/net/net.h"

/* An upload that has not been answered. It holds its share of QUOTA_UPLOADED_LAYERS already. */
struct pending_upload {
	struct upload upload;
	size_t n_layers;
};

static struct catalog *catalog_of(const struct connection *connection)
{
	return &net_of(connection)->admin_queue->catalog;
}

static void reply_with_adapter(struct connection *connection, uint64_t id, struct adapter *adapter)
{
	Moe__Adapter out = MOE__ADAPTER__INIT;

	out.handle = adapter->entry.handle;
	out.name = adapter->entry.source.name;
	out.rank = adapter->rank;
	out.weight_bytes = adapter->entry.bytes;
	out.fingerprint = adapter->fingerprint;
	out.identity = adapter->identity;
	connection_reply(connection, REPLY(id, ADAPTER, adapter, &out));
}

int adapters_open(struct connection *connection, uint64_t id, const Moe__OpenAdapter *open, struct error *err)
{
	struct adapter *adapter;
	struct model *model;

	int r = catalog_find_handle(catalog_of(connection), open->model, &model, err);
	if (r == 0)
		r = model_find_adapter_name(model, open->name, &adapter, err);
	if (r == 0)
		reply_with_adapter(connection, id, adapter);
	return r;
}

/* ---- Closing ---- */

/* An operator's adapter is refused, since every client can name those. */
static int find_own(const struct connection *connection, struct model *model, uint64_t handle, struct adapter **ret,
		    struct error *err)
{
	int r = model_find_adapter_handle(model, handle, &connection->requester.adapter_owner, ret, err);

	if (r == 0 && !(*ret)->owner)
		return error_set(err, -EPERM, "the adapter %s was not uploaded, so only the admin socket can change it",
				 (*ret)->entry.source.name);
	return r;
}

int adapters_close(struct connection *connection, uint64_t id, const Moe__CloseAdapter *close, struct error *err)
{
	struct adapter *adapter;
	struct model *model;

	int r = catalog_find_handle(catalog_of(connection), close->model, &model, err);
	if (r == 0)
		r = find_own(connection, model, close->adapter, &adapter, err);
	if (r == 0)
		catalog_remove_adapter(catalog_of(connection), adapter);
	else if (r != -ESTALE)
		return r;
	connection_reply(connection, DONE(id));
	return 0;
}

void adapters_close_all(struct connection *connection)
{
	if (connection->quota.held[QUOTA_UPLOADED_LAYERS])
		catalog_remove_uploads(catalog_of(connection), &connection->requester.adapter_owner);
}

void adapters_on_unused(struct adapter_owner *owner, const struct adapter *adapter)
{
	struct connection *connection = container_of(owner, struct connection, requester.adapter_owner);

	quota_give_back(&connection->quota, QUOTA_UPLOADED_BYTES, adapter->entry.bytes);
	quota_give_back(&connection->quota, QUOTA_UPLOADED_LAYERS, adapter->model->n_layers);
	connection_put(connection);
}

/* ---- Uploading ---- */

/* Only the load finds out the size. Jobs run one at a time, so nobody else can take the room meanwhile. */
static void begin(const struct admin_request *request)
{
	const struct connection *connection = request->client;
	struct upload *upload = request->upload;

	upload->max_bytes = quota_room(&connection->quota, QUOTA_UPLOADED_BYTES, &upload->limited_by);
}

static void answer(const struct admin_request *request, const char *summary, const struct error *failure)
{
	struct pending_upload *pending = container_of(request->upload, struct pending_upload, upload);
	struct connection *connection = request->client;
	struct adapter *adapter = pending->upload.adapter;

	if (failure) {
		connection->set->stats->uploads_failed++;
		quota_give_back(&connection->quota, QUOTA_UPLOADED_LAYERS, pending->n_layers);
		connection_refuse(connection, request->id, failure);
	} else {
		connection->set->stats->uploads_made++;
		quota_take(&connection->quota, QUOTA_UPLOADED_BYTES, adapter->entry.bytes);
		connection_get(connection); /* The adapter holds this reference until it is unused. */
		log_debug("client %" PRIu64 " (%s) has uploaded the adapter %s", connection->id, connection->name,
			  pending->upload.name);
		reply_with_adapter(connection, request->id, adapter);
	}
	if (connection->state == CONNECTION_CLOSED) /* The client left too late to cancel the load. */
		adapters_close_all(connection);
	close_later(pending->upload.files.config.fd);
	free(pending);
	connection->queued--;
	connection_end_command(connection);
}

int adapters_check_uploads(const struct stats *stats, struct error *err)
{
	if (stats->devices->items->backend->n_ranks)
		return error_set(err, -ENOTSUP,
				 "under --parallel each rank reads adapters from disk, so none can be uploaded; use "
				 "`moectl load --adapter`");
	if (!stats->config->max_upload_mib)
		return error_set(err, -ENOTSUP, "the daemon takes no adapters from clients; see moed --max-upload-mib");
	return 0;
}

static int divide_memfd(const struct connection *connection, int fd, uint64_t config_size,
			struct adapter_upload_files *ret, struct error *err)
{
	const uint64_t most = connection->quota.limits[QUOTA_UPLOADED_BYTES].each;
	uint64_t size;

	int r = memfd_check(fd, &size, err);
	if (r < 0)
		return r;
	if (size > most)
		return error_because(err, -ENOSPC, REASON_CONNECTION_LIMIT,
				     "the adapter's files have %" PRIu64 " bytes, and a connection may upload %" PRIu64
				     "; see moed --max-upload-mib",
				     size, most);
	if (config_size > size)
		return error_set(err, -EINVAL, "a config of %" PRIu64 " bytes leaves the memfd, which has %" PRIu64,
				 config_size, size);
	*ret = (struct adapter_upload_files){ { fd, 0, config_size }, { fd, config_size, size - config_size } };
	return 0;
}

static int check_upload(struct connection *connection, const Moe__UploadAdapter *asked, int fd,
			struct pending_upload *pending, struct error *err)
{
	struct upload *upload = &pending->upload;
	struct adapter *replaced;
	struct model *model;

	*upload = (struct upload){ asked->model, asked->replaces, .owner = &connection->requester.adapter_owner,
				   .fd_limit = connection->channel.fd_limit };
	if (!*asked->name ||
	    (size_t)snprintf(upload->name, sizeof upload->name, "%s", asked->name) >= sizeof upload->name)
		return error_set(err, -EINVAL, "a name has 1 to %d bytes", SOURCE_NAME_SIZE - 1);
	text_make_printable(upload->name);

	int r = adapters_check_uploads(connection->set->stats, err);
	if (r == 0)
		r = divide_memfd(connection, fd, asked->config_size, &upload->files, err);
	if (r == 0)
		r = catalog_find_handle(catalog_of(connection), asked->model, &model, err);
	if (r == 0 && asked->replaces)
		r = find_own(connection, model, asked->replaces, &replaced, err);
	if (r != 0)
		return r;
	pending->n_layers = model->n_layers;
	return quota_check(&connection->quota, QUOTA_UPLOADED_LAYERS, pending->n_layers, err);
}

int adapters_upload(struct connection *connection, uint64_t id, const Moe__UploadAdapter *asked, int *fd,
		    struct error *err)
{
	struct pending_upload *pending = malloc(sizeof *pending);

	int r = pending ? check_upload(connection, asked, *fd, pending, err) : error_no_memory(err);
	if (r == 0) {
		const struct admin_request request = { ADMIN_UPLOAD,	 .upload = &pending->upload, .begin = begin,
						       .answer = answer, .client = connection,	     .id = id };

		r = admin_queue_add(net_of(connection)->admin_queue, &request, err);
	}
	if (r != 0) {
		connection->set->stats->uploads_failed++;
		free(pending);
		return r;
	}
	*fd = -1;
	quota_take(&connection->quota, QUOTA_UPLOADED_LAYERS, pending->n_layers);
	connection->queued++;
	connection_begin_command(connection);
	return 0;
}
