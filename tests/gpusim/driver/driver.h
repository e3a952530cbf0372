/* The parts of the stand-in driver, as they see each other. One lock guards all of it; entry.cpp takes it. */
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <type_traits>
#include <unistd.h>
#include <utility>
#include <vector>

extern "C" {
#include "common/cuda_driver.h"
}
#include "tests/gpusim/emulator/emulator.h"

namespace gpusim
{

/* Adding a function to moed's table fails the link until it is defined in this namespace. */
namespace api
{
/* NOLINTNEXTLINE(bugprone-macro-parentheses) */
#define X(name, version) std::remove_pointer_t<PFN_cu##name##_v##version> name;
CUDA_DRIVER_FUNCTIONS(X)
#undef X
} // namespace api

/* The one instance of a part's state. It is never destroyed, because a process may exit while the device works. */
template <class State>
State &the()
{
	static State *const state = new State();
	return *state;
}

/* The objects behind one kind of handle. Numbers are never reused, so a stale handle is always refused. */
template <class Handle, class Object>
class Handles
{
      public:
	Handle add(std::shared_ptr<Object> object)
	{
		auto handle = (Handle)(next += STEP);
		objects[handle] = std::move(object);
		return handle;
	}

	std::shared_ptr<Object> find(Handle handle) const
	{
		auto found = objects.find(handle);
		return found == objects.end() ? nullptr : found->second;
	}

	std::map<Handle, std::shared_ptr<Object>> objects;

      private:
	static constexpr uintptr_t STEP = 16; /* clear of the default streams' handles */
	uintptr_t next = 0;
};

class Fd
{
      public:
	explicit Fd(int fd = -1) : fd(fd)
	{
	}

	Fd(Fd &&other) noexcept : fd(std::exchange(other.fd, -1))
	{
	}

	Fd &operator=(Fd &&other) noexcept
	{
		std::swap(fd, other.fd);
		return *this;
	}

	~Fd()
	{
		if (fd >= 0)
			close(fd);
	}

	explicit operator bool() const
	{
		return fd >= 0;
	}

	int get() const
	{
		return fd;
	}

      private:
	int fd;
};

/* entry.cpp */

std::mutex &driver_lock();

/* The integer in an environment variable. */
uint64_t knob(const char *name, uint64_t fallback);

/* Appends a line to the file that GPUSIM_TRACE names, which many processes may share. */
void trace(const char *event, const char *subject);

/* What GPUSIM_BREAK asks of a kernel, or of a stream memory operation. */
enum class Breakage {
	NONE,
	IDLE,
	FAULT,
	HANG
};
Breakage breakage_of(const char *kernel);

/* context.cpp */

/* Only the first shares memory and events with other processes. */
constexpr int MAX_DEVICES = 4;
constexpr size_t DEVICE_BYTES = size_t{ 4 } << 30;
/* More takes an opt-in for each function. */
constexpr size_t DEFAULT_SHARED_BYTES = 48 << 10;

bool is_hopper();
size_t shared_bytes_limit();
CUresult check_initialised();
/* Also returns the error of a kernel that has faulted, for ever. */
CUresult check_context();
CUresult sticky_error();
void poison_context(CUresult error);
/* Both are the calling thread's. */
CUcontext primary_context();
CUdevice current_device();
uint64_t device_identity();

/* stream.cpp. Whatever waits here releases the lock meanwhile. */

struct Operation {
	/* Runs on the device thread, without the lock. */
	std::function<CUresult(AddressSpace &)> run;
	/* If set, holds the stream up until it returns true. Polled under the lock. */
	std::function<bool()> may_start = nullptr;
};

/* What the streams of one capture have been given so far. Each operation holds copies of its arguments, and none has
 * run. */
struct Capture {
	struct Node {
		Operation operation;
		std::set<size_t> after;
	};

	CUstream origin;
	std::vector<Node> nodes = {};
	bool is_valid = true, has_ended = false;
};

/* Where a stream stands in a capture, or where it stood when it recorded an event. */
struct CapturePoint {
	std::shared_ptr<Capture> capture;
	std::set<size_t> after = {};

	CUresult add(Operation operation)
	{
		capture->nodes.push_back({ std::move(operation), std::exchange(after, { capture->nodes.size() }) });
		return capture->is_valid ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
	}

	/* Answers a call that is not allowed during a capture. */
	CUresult invalidate(CUresult why = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
	{
		capture->is_valid = false;
		return why;
	}
};

/* Queues the operation, or adds it to the stream's capture. */
CUresult enqueue(CUstream handle, Operation operation);
/* Returns null if there is no such stream. */
std::optional<CapturePoint> *capture_of(CUstream handle);
/* Takes every stream out of the capture. */
void end_capture(Capture &capture);
/* Gives up if the context is lost. Ask to `poll` for what another process may bring about. */
CUresult wait_until(const std::function<bool()> &done, bool poll = false);
CUresult wait_for_all_streams();
/* Afterwards the device no longer uses memory that was out of the table before. */
void wait_for_running_operation();

/* graph.cpp */

/* For a call that the stand-in cannot capture. If the stream is capturing, that fails. */
CUresult refuse_capture(CUstream handle);
/* Has the stream wait for a point in a capture, which it joins if it has not yet. */
CUresult join_capture(CUstream handle, const CapturePoint &point);

/* host_function.cpp */

/* The calling thread is running a host function, and so may not use the driver. */
bool in_host_function();

/* share.cpp */

/* A memfd of POISON bytes. */
Fd create_poisoned_file(const char *name, size_t size);

/* The content of an IPC handle: where another process finds the exporter's memfd. */
struct Ticket {
	enum Kind : uint64_t {
		MEMORY = 1,
		EVENT
	} kind;
	uint64_t device, pid, fd, inode, size, serial, checksum;

	static Ticket issue(Kind kind, const Fd &file, size_t size);
	CUresult redeem(Kind expected, Fd &ret) const;
};

static_assert(sizeof(Ticket) == CU_IPC_HANDLE_SIZE);

/* What releasing the context destroys. */

void reset_events();
void reset_graphs();
void reset_memory();
void reset_modules();
void reset_streams();

} // namespace gpusim
