#include "daemon/catalog/upload.h"

#include "kernels/check.h"

/* The files' size is no guide, since a stack of updates is padded to its highest rank. */
int upload_load_part(const struct upload *upload, uint64_t held, const struct layer *layer,
		     const struct adapter_desc *desc, struct backend_adapter **ret, struct error *err)
{
	struct backend *backend = layer->backend;

	int r = adapter_check(&layer->weights->sizes, desc, err);
	if (r < 0)
		return r;
	if (held + backend->ops->measure_adapter(backend, layer->weights, desc) > upload->max_bytes)
		return error_because(
			err, -ENOSPC, upload->limited_by,
			"it takes more than the %.1f MiB that %s may still upload; close another adapter, or "
			"see moed --max-upload-mib",
			(double)upload->max_bytes / (1 << 20),
			upload->limited_by == REASON_CONNECTION_LIMIT ? "this connection" : "all clients together");
	r = backend_load_adapter(backend, layer->weights, desc, ret, err);
	if (r == 0 && (*ret)->image.kind == MEMORY_OWN_SHARED && (int)(*ret)->image.origin >= upload->fd_limit)
		return error_because(err, -EMFILE, REASON_DAEMON_LIMIT,
				     "--direct keeps a file open for each of its layers, and the daemon has no "
				     "descriptors left for clients; raise its limit on open files");
	return r;
}
