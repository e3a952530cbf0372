/* Decides for a model's lane, and pulls its clients into step.
 *
 * The clients of one batch are a convoy. The device waits for them to come back, and so moves through the layers with
 * them. The others advance more slowly, until the convoy reaches their layer and they join it. Nothing here knows in
 * which order layers are used. If a model is split, each device has a convoy of its own, and keeps expecting the
 * members that are busy on another device. So the same clients stay together on all of them. */
#pragma once

#include "daemon/sched/proposal.h"

/* Puts a client in the lane of its first quick job. Call it whenever another job has become the first. */
void convoy_place(struct sched_client *client, uint64_t now);
void convoy_forget(struct sched_client *client);

struct proposal convoy_propose(struct sched_model *model, bool merge, uint64_t now);

/* These bracket every batch, whichever lane proposed it. When convoy_start() is called, its jobs are still queued. */
void convoy_start(const struct proposal *proposal, const struct sched_batch *batch, uint64_t now);
void convoy_finish(const struct sched_batch *batch, uint64_t now);
