/* Enters what happens to requests and batches into the meters: the daemon's, the client's and the layer's. */
#pragma once

#include "daemon/engine/dispatcher.h"
#include "daemon/engine/request.h"

void account_admission(const struct request *request);

/* `code` is 0 or a negative errno. A request that is refused has not been admitted. */
void account_refusal(const struct request *request, int code);
void account_end(const struct request *request, int code, uint64_t now);

/* For the dispatcher's batch. The last does not need its requests, so it can wait until they have their replies. */
void account_batch_start(const struct dispatcher *dispatcher);
void account_batch_end(const struct dispatcher *dispatcher, uint64_t now);
void account_routing(const struct dispatcher *dispatcher, uint64_t now);
