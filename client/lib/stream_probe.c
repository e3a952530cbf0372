/* Tries out all that a stream link assumes of the driver, before any of the caller's work depends on it. */
#include "client/lib/gpu_context.h"
#include "client/lib/stream_link.h"
#include "common/util.h"

#define CALL 1
#define ROWS 2
#define POLL_INTERVAL_US 50
#define HOLD_US 1000 /* A wait that does not hold the stream has this long to show it. */
#define Y_BYTES 64

struct stream_probe {
	struct stream_link *link;
	CUstream stream;
	uint32_t timeout_ms;
};

static bool is_busy(const struct stream_probe *probe)
{
	return cu.StreamQuery(probe->stream) == CUDA_ERROR_NOT_READY;
}

static bool is_about_to_post(const struct stream_probe *probe)
{
	return !probe->link->page->request && is_busy(probe);
}

static int wait_while(bool (*holds)(const struct stream_probe *), const struct stream_probe *probe, struct error *err)
{
	const uint64_t deadline = now_ns() + probe->timeout_ms * NS_PER_MS;

	for (bool is_late = false; holds(probe); usleep(POLL_INTERVAL_US)) {
		if (is_late)
			return error_set(err, -ETIMEDOUT, "a stream has not moved on for %u ms", probe->timeout_ms);
		is_late = now_ns() > deadline;
	}
	return 0;
}

static int queue_call(void *context, CUstream stream, struct error *err)
{
	const struct stream_link *link = context;
	const struct device_rows y = { link->device_page + MAILBOX_CLIENT_OFFSET, Y_BYTES, Y_BYTES, 1 };

	int r = stream_link_post(link, &(struct stream_post){ CALL, ROWS, y }, stream, err);
	return r < 0 ? r : stream_link_wait(link, stream, err);
}

/* Replays the graph, and releases its wait by setting one half of the gate. */
static int replay(const struct stream_probe *probe, CUgraphExec graph, atomic_uint *half, struct error *err)
{
	struct mailbox_page *page = probe->link->page;
	volatile uint8_t *y = (uint8_t *)page + MAILBOX_CLIENT_OFFSET;

	*y = 0;
	page->rows = 0;
	int r = CUDA_CALL(err, GraphLaunch, graph, probe->stream);
	if (r == 0)
		r = wait_while(is_about_to_post, probe, err);
	if (r < 0)
		return r;
	if (atomic_exchange(&page->request, 0) != CALL || page->rows != ROWS || page->done || *y == 0)
		return error_set(err, -ENOTSUP, "a stream's writes do not reach shared memory in order");
	usleep(HOLD_US);
	if (!is_busy(probe))
		return error_set(err, -ENOTSUP, "a wait does not hold its stream");
	*half = true;
	r = wait_while(is_busy, probe, err);
	return r < 0 ? r : CUDA_CALL(err, StreamQuery, probe->stream);
}

/* Leaves the page as it was, unless the stream is stuck. The page then stays dead. */
static int try_link(const struct stream_probe *probe, struct error *err)
{
	struct mailbox_page *page = probe->link->page;
	CUgraphExec graph = NULL;

	int r = cuda_capture(probe->stream, queue_call, probe->link, &graph, err);
	if (r < 0)
		return r;
	r = replay(probe, graph, &page->done, err);
	if (r == 0)
		r = replay(probe, graph, &page->dead, err);

	page->dead = true;
	if (wait_while(is_busy, probe, NULL) == 0) {
		page->request = 0;
		page->done = true;
		page->dead = false;
	}
	cu.GraphExecDestroy(graph);
	return r;
}

static int choose(struct stream_link *link, uint32_t timeout_ms, struct error *err)
{
	const struct stream_probe probe = { link, link->gpu->stream, timeout_ms };
	struct error first;

	link->uses_host_function = false;
	if (try_link(&probe, &first) == 0)
		return 0;
	if (is_busy(&probe))
		return error_set(err, first.code, "cannot try out stream-ordered calls: %s", first.message);

	link->uses_host_function = true;
	int r = try_link(&probe, err);
	if (r < 0)
		error_prefix(err, "the driver can order calls neither by memory operations (%s) nor by a host function",
			     first.message);
	return r;
}

int stream_link_probe(struct stream_link *link, uint32_t timeout_ms, struct error *err)
{
	return IN_CONTEXT(link->gpu, err, choose(link, timeout_ms, err));
}
