#include "client/lib/stream_link.h"

#include "client/lib/gpu_context.h"
#include "common/spin.h"

#define NAN_BYTE 0xff /* Bytes of this make a NaN in every dtype that y may have. */
#define POLL_INTERVAL_US 50

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "`done` is the low half of the gate");

/* ---- With stream memory operations ---- */

static CUstreamBatchMemOpParams write_word(const struct stream_link *link, size_t offset, uint32_t value)
{
	return (CUstreamBatchMemOpParams){
		.writeValue = { CU_STREAM_MEM_OP_WRITE_VALUE_32, link->device_page + offset, .value = value },
	};
}

/* Each write is fenced, so the daemon that sees the request also sees the inputs and the closed gate. */
static int post_by_writing(const struct stream_link *link, const struct stream_post *post, CUstream stream,
			   struct error *err)
{
	CUstreamBatchMemOpParams writes[] = {
		write_word(link, offsetof(struct mailbox_page, done), false),
		write_word(link, offsetof(struct mailbox_page, rows), post->rows),
		write_word(link, offsetof(struct mailbox_page, request), post->call),
	};

	return CUDA_CALL(err, StreamBatchMemOp, stream, ARRAY_SIZE(writes), writes, 0);
}

static int wait_for_gate(const struct stream_link *link, CUstream stream, struct error *err)
{
	return CUDA_CALL(err, StreamWaitValue64, stream, link->device_page + offsetof(struct mailbox_page, done), 1,
			 CU_STREAM_WAIT_VALUE_GEQ);
}

/* ---- With a host function ---- */

/* A graph may outlive the mailbox, so the function's one argument is no pointer to a struct. It holds the number of the
 * page in the address space, and below that the call's id. */
#define CALL_BITS 16

_Static_assert(MAILBOX_MAX_CALLS < 1u << CALL_BITS && sizeof(void *) == 8, "both fit in a pointer");

static bool passes(void *page)
{
	return mailbox_page_passes(page);
}

static void post_and_wait(void *argument)
{
	struct mailbox_page *page = (void *)(((uintptr_t)argument >> CALL_BITS) * MAILBOX_BYTES);

	mailbox_page_post(page, (uintptr_t)argument % (1u << CALL_BITS));
	if (!spin_until(&(struct spin){ 0 }, passes, page))
		while (!passes(page))
			usleep(POLL_INTERVAL_US);
}

static int post_by_host_function(const struct stream_link *link, const struct stream_post *post, CUstream stream,
				 struct error *err)
{
	const uintptr_t argument = (uintptr_t)link->page / MAILBOX_BYTES << CALL_BITS | post->call;

	int r = CUDA_CALL(err, MemsetD32Async, link->device_page + offsetof(struct mailbox_page, rows), post->rows, 1,
			  stream);
	return r < 0 ? r : CUDA_CALL(err, LaunchHostFunc, stream, post_and_wait, (void *)argument);
}

/* ---- Either way ---- */

static int fill(const struct device_rows *y, CUstream stream, struct error *err)
{
	if (y->count == 0)
		return 0;
	if (y->stride == y->row_bytes)
		return CUDA_CALL(err, MemsetD8Async, y->address, NAN_BYTE, y->count * y->row_bytes, stream);
	return CUDA_CALL(err, MemsetD2D8Async, y->address, y->stride, NAN_BYTE, y->row_bytes, y->count, stream);
}

static int fill_and_post(const struct stream_link *link, const struct stream_post *post, CUstream stream,
			 struct error *err)
{
	int r = fill(&post->y, stream, err);
	if (r < 0)
		return r;
	return (link->uses_host_function ? post_by_host_function : post_by_writing)(link, post, stream, err);
}

int stream_link_post(const struct stream_link *link, const struct stream_post *post, void *stream, struct error *err)
{
	return IN_CONTEXT(link->gpu, err, fill_and_post(link, post, stream, err));
}

int stream_link_copy(const struct stream_link *link, uint64_t to, uint64_t from, size_t bytes, void *stream,
		     struct error *err)
{
	return IN_CONTEXT(link->gpu, err, CUDA_CALL(err, MemcpyAsync, to, from, bytes, stream));
}

/* The host function has done the waiting too, since a second one would double the cost. */
int stream_link_wait(const struct stream_link *link, void *stream, struct error *err)
{
	return link->uses_host_function ? 0 : IN_CONTEXT(link->gpu, err, wait_for_gate(link, stream, err));
}
