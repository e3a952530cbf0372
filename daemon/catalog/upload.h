/* An upload is an adapter that a client has sent as bytes. It is loaded as the operator's are, within limits. */
#pragma once

#include "daemon/catalog/catalog.h"

struct upload {
	uint64_t model;	   /* This is a handle. */
	uint64_t replaces; /* This is the handle of one of the owner's adapters, or 0. */
	char name[SOURCE_NAME_SIZE];
	struct adapter_owner *owner;
	struct adapter_upload_files files;

	uint64_t max_bytes;	/* The weights may take this much, which is set just before the load. */
	enum reason limited_by; /* This says whose quota that is. */
	int fd_limit;		/* The weights may keep only descriptors with lower numbers. */

	struct adapter *adapter; /* A load that succeeds sets this. */
};

/* Loads one layer's part of the upload's adapter, unless that would break a limit. `held` counts the earlier parts. */
int upload_load_part(const struct upload *upload, uint64_t held, const struct layer *layer,
		     const struct adapter_desc *desc, struct backend_adapter **ret, struct error *err);
