/* Adapters: those that the daemon holds for all clients, and those that this connection uploads. */
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "client/lib/direct.h"
#include "common/util.h"

#define DEFAULT_NAME "uploaded"

static void destroy_adapter(struct client_handle *handle)
{
	moe_adapter_close(container_of(handle, struct moe_adapter, handle));
}

static void describe_weights(struct moe_adapter *adapter, const Moe__Adapter *source)
{
	adapter->info.rank = source->rank;
	adapter->info.weight_bytes = source->weight_bytes;
	adapter->info.fingerprint = source->fingerprint;
	adapter->identity = source->identity;
}

/* Completes an adapter whose opening has had that result, or frees it. */
static int publish(struct moe_adapter *adapter, struct moe_model *model, int result, struct moe_adapter **ret)
{
	if (result < 0) {
		free(adapter);
		return result;
	}

	const Moe__Adapter *source = adapter->opening.reply->adapter;
	adapter->id = source->handle;
	adapter->model = model->id;
	adapter->info.name = source->name;
	describe_weights(adapter, source);
	client_handle_add(&adapter->handle, model->handle.client, destroy_adapter);
	*ret = adapter;
	return 0;
}

int moe_adapter_open(struct moe_model *model, const char *name, struct moe_adapter **ret, struct moe_error *err)
{
	Moe__OpenAdapter open = MOE__OPEN_ADAPTER__INIT;

	struct moe_adapter *adapter = calloc(1, sizeof *adapter);
	if (!adapter)
		return error_no_memory(as_error(err));
	open.model = model->id;
	if (name)
		open.name = (char *)name;

	int r = rpc_call(model->handle.client, COMMAND(OPEN_ADAPTER, open_adapter, &open), -1, MOE__REPLY__BODY_ADAPTER,
			 &adapter->opening, as_error(err));
	return publish(adapter, model, r, ret);
}

void moe_adapter_close(struct moe_adapter *adapter)
{
	Moe__CloseAdapter close = MOE__CLOSE_ADAPTER__INIT;

	if (!adapter)
		return;

	struct moe_client *client = adapter->handle.client;
	direct_forget(client, adapter->id);
	close.model = adapter->model;
	close.adapter = adapter->id;
	if (adapter->is_uploaded) /* Nobody waits for the reply. */
		rpc_start(client, &adapter->opening, COMMAND(CLOSE_ADAPTER, close_adapter, &close), -1, NULL);
	rpc_clear(client, &adapter->opening);
	client_handle_remove(&adapter->handle);
	free(adapter);
}

const struct moe_adapter_info *moe_adapter_describe(const struct moe_adapter *adapter)
{
	return &adapter->info;
}

uint64_t moe_adapter_identity(const struct moe_adapter *adapter)
{
	return adapter->identity;
}

/* ---- Uploading ---- */

static bool write_all(int fd, const char *data, size_t size)
{
	for (ssize_t n; size > 0; data += n, size -= (size_t)n)
		if ((n = TEMP_FAILURE_RETRY(write(fd, data, size))) < 0)
			return false;
	return true;
}

/* Returns a descriptor. */
static int copy_to_memfd(const struct moe_adapter_files *files, struct error *err)
{
	const int fd = memfd_create("moed-adapter", MFD_CLOEXEC | MFD_ALLOW_SEALING);

	if (fd >= 0 && write_all(fd, files->config, files->config_size) &&
	    write_all(fd, files->weights, files->weights_size) &&
	    fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_WRITE) == 0)
		return fd;

	int r = error_errno(err, "cannot copy the adapter for the daemon");
	if (fd >= 0)
		close(fd);
	return r;
}

/* Completes the command and sends it. Clear *ret after a success. */
static int upload(struct moe_client *client, Moe__UploadAdapter *command, const struct moe_adapter_files *given,
		  struct rpc *ret, struct error *err)
{
	struct moe_adapter_files files;

	int r = copy_sized(&files, sizeof files, SIZE_UP_TO(struct moe_adapter_files, weights_size), given,
			   "moe_adapter_files", err);
	if (r < 0)
		return r;
	if (files.flags)
		return error_set(err, -ENOTSUP, "libmoe " MOED_VERSION " does not know the flags %#x", files.flags);

	const int fd = copy_to_memfd(&files, err);
	if (fd < 0)
		return fd;
	command->config_size = files.config_size;
	*ret = RPC_INIT;
	r = rpc_start(client, ret, COMMAND(UPLOAD_ADAPTER, upload_adapter, command), fd, err);
	close(fd);
	if (r == 0)
		r = rpc_finish_slowly(client, ret, MOE__REPLY__BODY_ADAPTER, err);
	if (r < 0)
		rpc_clear(client, ret);
	return r;
}

int moe_adapter_upload(struct moe_model *model, const char *name, const struct moe_adapter_files *files,
		       struct moe_adapter **ret, struct moe_error *err)
{
	Moe__UploadAdapter command = MOE__UPLOAD_ADAPTER__INIT;

	struct moe_adapter *adapter = calloc(1, sizeof *adapter);
	if (!adapter)
		return error_no_memory(as_error(err));
	adapter->is_uploaded = true;
	command.model = model->id;
	command.name = name ? (char *)name : DEFAULT_NAME;
	return publish(adapter, model, upload(model->handle.client, &command, files, &adapter->opening, as_error(err)),
		       ret);
}

/* The daemon revokes any lease on the old weights before it answers, so direct calls move to the new ones too. */
int moe_adapter_replace(struct moe_adapter *adapter, const struct moe_adapter_files *files, struct moe_error *err)
{
	Moe__UploadAdapter command = MOE__UPLOAD_ADAPTER__INIT;
	struct rpc rpc;

	command.model = adapter->model;
	command.name = (char *)adapter->info.name;
	command.replaces = adapter->id;

	int r = upload(adapter->handle.client, &command, files, &rpc, as_error(err));
	if (r < 0)
		return r;
	describe_weights(adapter, rpc.reply->adapter);
	rpc_clear(adapter->handle.client, &rpc);
	return 0;
}
