/* A client with a mailbox and a CUDA stream, on the stand-in driver. The daemon may be on either device. */
#pragma once

#include <stdatomic.h>

#include "common/cuda_driver.h"
#include "tests/e2e/problem.h"

#define assert_cuda(name, ...) assert_ok(CUDA_CALL((struct error *)&err, name, __VA_ARGS__))

struct streamer {
	struct peer *peer;
	struct moe_mailbox *mailbox;
	CUstream stream;
};

/* Makes that GPU the thread's current one. Start the daemon first. */
void use_gpu(CUdevice gpu);

struct streamer *new_streamer(struct peer *peer);
uint32_t prepare_call(struct streamer *streamer, const struct moe_call *call);
void enqueue_and_join(struct streamer *streamer, uint32_t id);

void begin_capture(struct streamer *streamer);
CUgraphExec end_capture(struct streamer *streamer);

/* Waits for the stream, and returns what the mailbox's check does. */
int finish_step(struct streamer *streamer);

/* Zeroed host memory, which the stand-in's GPU reaches at the same address. */
void *pinned_memory(size_t size);

/* The stream stands still here until the test sets the flag. */
atomic_uint *hold_stream(CUstream stream);

/* The stream sets the flag when it gets here. */
atomic_uint *mark_stream(CUstream stream);
void await_flag(const atomic_uint *flag);

/* Runs the problem through the socket and then through the mailbox, and expects the same bytes in the whole buffer. */
void assert_same_as_socket(struct streamer *streamer, struct problem *problem);

/* The same for the problem's first rows, with moe_launch() and tensors that are in no buffer. */
void assert_launch_same_as_socket(struct streamer *streamer, struct problem *problem, uint32_t id, uint32_t rows);

extern unsigned n_replays;

void add_direct_gpu_tests(Suite *suite);
void add_replay_tests(Suite *suite);
void add_stream_failure_tests(Suite *suite);
void add_stream_library_tests(Suite *suite);
