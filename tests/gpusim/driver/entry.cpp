/* The library's one exported function, and what every call goes through: injected failures, the lock, the context. */
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <pthread.h>
#include <string_view>

#include "tests/gpusim/driver/driver.h"

/* A program may define this to have a call return an error: in place of its work, or with *carry_out after it. */
extern "C" __attribute__((weak, visibility("default"))) CUresult gpusim_intercept(const char *name, bool *carry_out);

namespace gpusim
{
namespace
{

enum class Needs {
	NOTHING,
	INIT,
	CONTEXT
};

/* A real driver lets a few more calls through without a context, but promises none of them. */
constexpr Needs needs_of(std::string_view name)
{
	for (std::string_view prefix : { "cuInit", "cuDriver", "cuGetError" })
		if (name.substr(0, prefix.size()) == prefix)
			return Needs::NOTHING;
	for (std::string_view prefix : { "cuDevice", "cuCtxSet", "cuCtxPush", "cuCtxPop", "cuPointer",
					 "cuMemGetAllocation", "cuMemCreate", "cuMemRelease", "cuMemExport",
					 "cuMemImport", "cuMemAddress", "cuMemMap", "cuMemUnmap", "cuMemSetAccess" })
		if (name.substr(0, prefix.size()) == prefix)
			return Needs::INIT;
	return Needs::CONTEXT;
}

struct Function {
	const char *name;
	void *address;
	int version;
	Needs needs;
	std::atomic<uint64_t> calls{ 0 };
};

enum Index {
#define X(name, version) INDEX_##name,
	CUDA_DRIVER_FUNCTIONS(X)
#undef X
	N_FUNCTIONS
};

extern Function functions[N_FUNCTIONS];

/* The device thread does not survive a fork, and the lock may have been held. */
std::atomic<bool> forked;

Function *find_function(std::string_view name)
{
	for (Function &function : functions)
		if (name == function.name)
			return &function;
	return nullptr;
}

[[noreturn]] void refuse_knob(const char *name, const char *expected)
{
	fprintf(stderr, "gpusim: %s=%s is not %s\n", name, getenv(name), expected);
	abort();
}

const char *knob_text(const char *name)
{
	const char *text = getenv(name);
	return text && *text ? text : nullptr;
}

void hang_if_asked(const Function &function)
{
	const char *name = knob_text("GPUSIM_HANG");

	if (!name)
		return;
	const Function *chosen = find_function(name);
	if (!chosen)
		refuse_knob("GPUSIM_HANG", "a function of the driver");
	const char *trigger = knob_text("GPUSIM_HANG_IF");
	if (chosen == &function && (!trigger || access(trigger, F_OK) == 0))
		for (;;)
			pause();
}

CUresult fail_if_asked(Function &function)
{
	const uint64_t call = ++function.calls;
	const char *text = knob_text("GPUSIM_FAIL");

	if (!text)
		return CUDA_SUCCESS;
	char *end = const_cast<char *>(strchrnul(text, ':'));
	const Function *chosen = find_function({ text, static_cast<size_t>(end - text) });
	uint64_t first = *end == ':' ? strtoull(end + 1, &end, 10) : 0;
	uint64_t result = *end == ':' ? strtoull(end + 1, &end, 10) : 0;
	if (!chosen || !first || !result || result > CUDA_ERROR_UNKNOWN || *end)
		refuse_knob("GPUSIM_FAIL", "FUNCTION:N:CURESULT");
	return chosen == &function && call >= first ? static_cast<CUresult>(result) : CUDA_SUCCESS;
}

template <Index INDEX, auto IMPLEMENTATION>
struct Entry;

template <Index INDEX, class... Args, CUresult (*IMPLEMENTATION)(Args...)>
struct Entry<INDEX, IMPLEMENTATION> {
	static CUresult call(Args... args)
	{
		bool carry_out = false;
		CUresult injected =
			gpusim_intercept ? gpusim_intercept(functions[INDEX].name, &carry_out) : CUDA_SUCCESS;
		CUresult result = injected && !carry_out ? injected : checked_call(args...);

		return injected ? injected : result;
	}

	static CUresult checked_call(Args... args)
	{
		Function &function = functions[INDEX];

		hang_if_asked(function);
		if (CUresult result = fail_if_asked(function))
			return result;
		if (function.needs == Needs::NOTHING && INDEX != INDEX_Init)
			return IMPLEMENTATION(args...);
		if (forked)
			return CUDA_ERROR_NOT_INITIALIZED;
		if (in_host_function())
			return CUDA_ERROR_NOT_PERMITTED;

		std::lock_guard lock(driver_lock());
		if (function.needs != Needs::NOTHING)
			if (CUresult result = function.needs == Needs::INIT ? check_initialised() : check_context())
				return result;
		return IMPLEMENTATION(args...);
	}
};

Function functions[N_FUNCTIONS] = {
#define X(name, version)                                                                                               \
	{ "cu" #name, reinterpret_cast<void *>(Entry<INDEX_##name, api::name>::call), version, needs_of("cu" #name) },
	CUDA_DRIVER_FUNCTIONS(X)
#undef X
};

struct Lock {
	Lock()
	{
		pthread_atfork(nullptr, nullptr, [] { forked = true; });
	}

	std::mutex mutex;
};

} // namespace

std::mutex &driver_lock()
{
	return the<Lock>().mutex;
}

uint64_t knob(const char *name, uint64_t fallback)
{
	const char *text = knob_text(name);
	char *end;

	if (!text)
		return fallback;
	uint64_t value = strtoull(text, &end, 0);
	if (*end)
		refuse_knob(name, "an integer");
	return value;
}

void trace(const char *event, const char *subject)
{
	const char *path = knob_text("GPUSIM_TRACE");

	if (!path)
		return;
	FILE *file = fopen(path, "ae");
	if (!file)
		refuse_knob("GPUSIM_TRACE", "a file that can be written");
	fprintf(file, "%s %s\n", event, subject);
	fclose(file);
}

Breakage breakage_of(const char *kernel)
{
	const char *text = knob_text("GPUSIM_BREAK");

	if (!text)
		return Breakage::NONE;
	const std::string_view how = strchrnul(text, ':');
	if (how != ":idle" && how != ":fault" && how != ":hang")
		refuse_knob("GPUSIM_BREAK", "PREFIX:idle, PREFIX:fault or PREFIX:hang");
	if (strncmp(kernel, text, how.data() - text) != 0)
		return Breakage::NONE;
	return how == ":idle" ? Breakage::IDLE : how == ":fault" ? Breakage::FAULT : Breakage::HANG;
}

} // namespace gpusim

/* Other versions of a function may have other signatures, so only the one in moed's table is offered. */
__attribute__((visibility("default"))) CUresult cuGetProcAddress_v2(const char *symbol, void **pfn, int cudaVersion,
								    cuuint64_t flags,
								    CUdriverProcAddressQueryResult *symbolStatus)
{
	if (!symbol || !pfn || cudaVersion > CUDA_VERSION || flags > CU_GET_PROC_ADDRESS_LEGACY_STREAM)
		return CUDA_ERROR_INVALID_VALUE;

	const gpusim::Function *function = gpusim::find_function(symbol);
	*pfn = function && function->version == cudaVersion ? function->address : nullptr;
	if (symbolStatus)
		*symbolStatus = *pfn ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
	return CUDA_SUCCESS;
}
