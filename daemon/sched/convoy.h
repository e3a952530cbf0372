/* A model's lane, which pulls its clients into step.
 *
 * The clients of one batch are a convoy. The device waits for them to come back, and so moves through the layers with
 * them. The others advance more slowly, until the convoy reaches their layer and takes them aboard. Nothing here knows
 * in which order layers are used. */
#pragma once

#include "daemon/sched/proposal.h"

/* To be called when another quick job has become the client's first. */
void convoy_place(struct sched_client *client, uint64_t now);
void convoy_forget(struct sched_client *client);

struct proposal convoy_proposal(struct sched_model *model, bool merge, uint64_t now);

/* The batch of any lane's proposal is about to run, and its jobs are still queued. */
void convoy_board(const struct proposal *proposal, const struct sched_batch *batch, uint64_t now);
void convoy_finish(const struct sched_batch *batch, uint64_t now);
