/* An event is complete when the device has reached its latest record. */
#include <atomic>
#include <chrono>
#include <cstring>
#include <sys/mman.h>

#include "tests/gpusim/driver/driver.h"

namespace gpusim
{
namespace
{

struct Progress {
	std::atomic<uint64_t> recorded, reached;
	std::atomic<bool> destroyed;
	std::atomic<std::chrono::steady_clock::duration> reached_at;
};

struct Event {
	std::shared_ptr<Progress> progress;
	Fd file; /* only in the process that created a shared event */
	Ticket ticket = {};
	std::optional<CapturePoint> captured; /* Its latest record was in a capture. */
};

Handles<CUevent, Event> &events()
{
	return the<Handles<CUevent, Event>>();
}

CUresult map_progress(Event &event, const Fd &file)
{
	void *page = mmap(nullptr, sizeof(Progress), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);

	if (page == MAP_FAILED)
		return CUDA_ERROR_OUT_OF_MEMORY;
	event.progress.reset(static_cast<Progress *>(page), [](Progress *p) { munmap(p, sizeof *p); });
	return CUDA_SUCCESS;
}

/* Using an event that its creator has destroyed is undefined on a GPU, and an error here. */
std::shared_ptr<Progress> progress_of(CUevent handle)
{
	auto event = events().find(handle);
	return event && !event->progress->destroyed ? event->progress : nullptr;
}

} // namespace

void reset_events()
{
	while (!events().objects.empty())
		api::EventDestroy(events().objects.begin()->first);
}

CUresult api::EventCreate(CUevent *ret, unsigned flags)
{
	auto event = std::make_shared<Event>();

	if (flags & ~(CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING | CU_EVENT_INTERPROCESS))
		return CUDA_ERROR_INVALID_VALUE;
	if (flags & CU_EVENT_INTERPROCESS) {
		if (!(flags & CU_EVENT_DISABLE_TIMING))
			return CUDA_ERROR_INVALID_VALUE;
		event->file = Fd(memfd_create("gpusim-event", MFD_CLOEXEC));
		if (!event->file || ftruncate(event->file.get(), sizeof(Progress)) < 0)
			return CUDA_ERROR_OUT_OF_MEMORY;
		if (CUresult result = map_progress(*event, event->file))
			return result;
		event->ticket = Ticket::issue(Ticket::EVENT, event->file, sizeof(Progress));
	} else {
		event->progress = std::make_shared<Progress>();
	}
	*ret = events().add(event);
	return CUDA_SUCCESS;
}

CUresult api::EventDestroy(CUevent handle)
{
	auto event = events().find(handle);

	if (!event)
		return CUDA_ERROR_INVALID_HANDLE;
	if (event->file)
		event->progress->destroyed = true;
	events().objects.erase(handle);
	return CUDA_SUCCESS;
}

CUresult api::EventRecord(CUevent handle, CUstream stream)
{
	auto progress = progress_of(handle);

	if (!progress)
		return CUDA_ERROR_INVALID_HANDLE;
	const std::optional<CapturePoint> *capture = capture_of(stream);
	if (!capture)
		return CUDA_ERROR_INVALID_HANDLE;
	events().find(handle)->captured = *capture;
	if (*capture)
		return CUDA_SUCCESS;
	auto reach = [progress, record = progress->recorded + 1](AddressSpace &) {
		progress->reached_at = std::chrono::steady_clock::now().time_since_epoch();
		if (progress->reached < record)
			progress->reached = record;
		return CUDA_SUCCESS;
	};
	if (CUresult result = enqueue(stream, { reach }))
		return result;
	progress->recorded++;
	return CUDA_SUCCESS;
}

CUresult api::EventQuery(CUevent handle)
{
	auto progress = progress_of(handle);

	if (!progress)
		return CUDA_ERROR_INVALID_HANDLE;
	if (events().find(handle)->captured)
		return CUDA_ERROR_CAPTURED_EVENT;
	uint64_t record = progress->recorded;
	return progress->reached >= record ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult api::EventSynchronize(CUevent handle)
{
	auto progress = progress_of(handle);

	if (!progress)
		return CUDA_ERROR_INVALID_HANDLE;
	const bool shared = events().find(handle)->ticket.kind == Ticket::EVENT;
	return wait_until([&, record = progress->recorded.load()] { return progress->reached >= record; }, shared);
}

CUresult api::EventElapsedTime(float *ret_ms, CUevent start, CUevent end)
{
	for (CUevent event : { start, end })
		if (CUresult result = EventQuery(event))
			return result;
	*ret_ms = std::chrono::duration<float, std::milli>(progress_of(end)->reached_at.load() -
							   progress_of(start)->reached_at.load())
			  .count();
	return CUDA_SUCCESS;
}

CUresult api::StreamWaitEvent(CUstream stream, CUevent handle, unsigned flags)
{
	auto progress = progress_of(handle);

	if (!progress || flags)
		return progress ? CUDA_ERROR_INVALID_VALUE : CUDA_ERROR_INVALID_HANDLE;
	if (const std::optional<CapturePoint> &point = events().find(handle)->captured)
		return join_capture(stream, *point);
	if (refuse_capture(stream))
		return CUDA_ERROR_STREAM_CAPTURE_ISOLATION;
	if (progress->reached < progress->recorded)
		trace("waiting", program_invocation_short_name);
	return enqueue(stream,
		       { [](AddressSpace &) { return CUDA_SUCCESS; },
			 [progress, record = progress->recorded.load()] { return progress->reached >= record; } });
}

CUresult api::IpcGetEventHandle(CUipcEventHandle *ret, CUevent handle)
{
	auto event = events().find(handle);

	if (!event || !event->file)
		return CUDA_ERROR_INVALID_HANDLE;
	memcpy(ret, &event->ticket, sizeof *ret);
	return CUDA_SUCCESS;
}

CUresult api::IpcOpenEventHandle(CUevent *ret, CUipcEventHandle handle)
{
	auto event = std::make_shared<Event>();
	Fd file;

	memcpy(&event->ticket, &handle, sizeof handle);
	if (CUresult result = event->ticket.redeem(Ticket::EVENT, file))
		return result;
	if (CUresult result = map_progress(*event, file))
		return result;
	*ret = events().add(event);
	return CUDA_SUCCESS;
}

} // namespace gpusim
