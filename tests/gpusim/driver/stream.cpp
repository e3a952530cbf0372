/* Streams, and the one thread that plays the device. It starts late and serves streams in a seeded order, so that a
 * missing synchronisation shows. */
#include <algorithm>
#include <condition_variable>
#include <csignal>
#include <deque>
#include <thread>

#include "tests/gpusim/driver/memory.h"
#include "tests/gpusim/emulator/random.h"

namespace gpusim
{
namespace
{

using std::chrono::microseconds;

constexpr microseconds FIRST_POLL_INTERVAL{ 25 }, POLL_INTERVAL{ 200 };
constexpr uint32_t MAX_LATENESS_US = 500;

struct Queued {
	Operation operation;
	uint64_t serial;
};

struct Stream {
	bool blocking; /* ordered with the legacy default stream */
	std::deque<Queued> queue;
	CUdevice owner = current_device();
	std::optional<CapturePoint> capture = std::nullopt;

	bool finished(uint64_t serial) const
	{
		return queue.empty() || queue.front().serial > serial;
	}
};

using StreamPtr = std::shared_ptr<Stream>;

struct Device {
	Handles<CUstream, Stream> streams;
	StreamPtr legacy = std::make_shared<Stream>();
	std::vector<StreamPtr> busy; /* keeps a destroyed stream until its work is done */
	uint64_t last_serial = 0;
	uint64_t running_serial = 0;
	unsigned waiters = 0;
	bool started = false;
	std::condition_variable_any work, progress;
	Random random{ knob("GPUSIM_SEED", 1) };
};

Device &device()
{
	return the<Device>();
}

StreamPtr find_stream(CUstream handle)
{
	return !handle || handle == CU_STREAM_LEGACY ? device().legacy : device().streams.find(handle);
}

bool may_start(const StreamPtr &stream)
{
	const Queued &head = stream->queue.front();

	for (const StreamPtr &other : device().busy) {
		bool ordered =
			stream == device().legacy ? other->blocking : stream->blocking && other == device().legacy;
		if (ordered && !other->finished(head.serial))
			return false;
	}
	return !head.operation.may_start || head.operation.may_start();
}

StreamPtr pick_stream()
{
	const std::vector<StreamPtr> &busy = device().busy;
	size_t first = device().random.below(busy.size());

	for (size_t i = 0; i < busy.size(); i++)
		if (const StreamPtr &stream = busy[(first + i) % busy.size()]; may_start(stream))
			return stream;
	return nullptr;
}

CUresult run_unlocked(const Operation &operation, CUdevice owner)
{
	std::vector<Range> ranges = accessible_ranges(owner);
	CUresult result;

	driver_lock().unlock();
	{
		AddressSpace memory(std::move(ranges));
		result = operation.run(memory);
	}
	driver_lock().lock();
	return result;
}

void run_head(const StreamPtr &stream)
{
	Device &d = device();

	d.running_serial = stream->queue.front().serial;
	CUresult result = run_unlocked(stream->queue.front().operation, stream->owner);
	d.running_serial = 0;

	stream->queue.pop_front();
	if (stream->queue.empty())
		d.busy.erase(std::find(d.busy.begin(), d.busy.end(), stream));
	if (result != CUDA_SUCCESS) {
		poison_context(result);
		for (const StreamPtr &abandoned : std::exchange(d.busy, {}))
			abandoned->queue.clear();
	}
	d.progress.notify_all();
}

[[noreturn]] void serve()
{
	Device &d = device();
	std::unique_lock lock(driver_lock());

	for (;;) {
		d.work.wait(lock, [&] { return !d.busy.empty(); });
		d.work.wait_for(lock, microseconds(d.random.below(MAX_LATENESS_US)), [&] { return d.waiters > 0; });
		for (microseconds pause = FIRST_POLL_INTERVAL; !d.busy.empty();) {
			if (StreamPtr stream = pick_stream()) {
				run_head(stream);
				pause = FIRST_POLL_INTERVAL;
			} else {
				d.work.wait_for(lock, pause);
				pause = std::min(2 * pause, POLL_INTERVAL);
			}
		}
	}
}

void start_device_thread()
{
	sigset_t asynchronous, old;

	/* The program's signals are meant for its own threads. */
	sigfillset(&asynchronous);
	for (int signal : { SIGSEGV, SIGBUS, SIGFPE, SIGILL })
		sigdelset(&asynchronous, signal);
	pthread_sigmask(SIG_SETMASK, &asynchronous, &old);
	std::thread(serve).detach();
	pthread_sigmask(SIG_SETMASK, &old, nullptr);
}

} // namespace

CUresult enqueue(CUstream handle, Operation operation)
{
	Device &d = device();
	StreamPtr stream = find_stream(handle);

	if (!stream || stream->owner != current_device())
		return CUDA_ERROR_INVALID_HANDLE;
	if (stream->capture)
		return stream->capture->add(std::move(operation));
	if (!std::exchange(d.started, true))
		start_device_thread();
	if (stream->queue.empty())
		d.busy.push_back(stream);
	stream->queue.push_back({ std::move(operation), ++d.last_serial });
	d.work.notify_one();
	return CUDA_SUCCESS;
}

std::optional<CapturePoint> *capture_of(CUstream handle)
{
	StreamPtr stream = find_stream(handle);

	return stream ? &stream->capture : nullptr;
}

void end_capture(Capture &capture)
{
	capture.has_ended = true;
	for (const auto &[handle, stream] : device().streams.objects)
		if (stream->capture && stream->capture->capture.get() == &capture)
			stream->capture.reset();
}

CUresult wait_until(const std::function<bool()> &done, bool poll)
{
	Device &d = device();

	d.waiters++;
	d.work.notify_one();
	while (!sticky_error() && !done()) {
		if (poll)
			d.progress.wait_for(driver_lock(), POLL_INTERVAL);
		else
			d.progress.wait(driver_lock());
	}
	d.waiters--;
	return sticky_error();
}

CUresult wait_for_all_streams()
{
	const std::vector<StreamPtr> &busy = device().busy;

	for (const auto &[handle, stream] : device().streams.objects)
		if (stream->capture)
			return stream->capture->invalidate();
	return wait_until([&, serial = device().last_serial] {
		return std::all_of(busy.begin(), busy.end(), [=](const StreamPtr &s) { return s->finished(serial); });
	});
}

void wait_for_running_operation()
{
	if (uint64_t serial = device().running_serial)
		wait_until([=] { return device().running_serial != serial; });
}

void reset_streams()
{
	device().streams.objects.clear();
}

CUresult api::StreamCreate(CUstream *ret, unsigned flags)
{
	if (flags & ~CU_STREAM_NON_BLOCKING)
		return CUDA_ERROR_INVALID_VALUE;
	*ret = device().streams.add(std::make_shared<Stream>(Stream{ flags == CU_STREAM_DEFAULT, {} }));
	return CUDA_SUCCESS;
}

CUresult api::StreamDestroy(CUstream handle)
{
	return device().streams.objects.erase(handle) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

CUresult api::StreamSynchronize(CUstream handle)
{
	StreamPtr stream = find_stream(handle);

	if (!stream)
		return CUDA_ERROR_INVALID_HANDLE;
	if (stream->capture)
		return stream->capture->invalidate();
	if (stream == device().legacy) /* which also waits for the blocking streams */
		enqueue(handle, { [](AddressSpace &) { return CUDA_SUCCESS; } });
	return wait_until([&, serial = device().last_serial] { return stream->finished(serial); });
}

CUresult api::StreamQuery(CUstream handle)
{
	StreamPtr stream = find_stream(handle);

	if (!stream)
		return CUDA_ERROR_INVALID_HANDLE;
	if (stream->capture)
		return stream->capture->invalidate();
	return stream->queue.empty() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

} // namespace gpusim
