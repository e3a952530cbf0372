/* A host function holds up its own stream while other streams go on. All host functions run one at a time, which a real
 * driver may do too. */
#include <future>

#include "tests/gpusim/driver/driver.h"

namespace gpusim
{
namespace
{

struct Turn {
	std::mutex mutex;
};

/* See the stack of contexts for why this is not in the default TLS model. */
__attribute__((tls_model("initial-exec"))) thread_local bool is_calling;

void call(CUhostFn function, void *argument)
{
	std::lock_guard turn(the<Turn>().mutex);

	is_calling = true;
	function(argument);
}

} // namespace

bool in_host_function()
{
	return is_calling;
}

/* The function starts when the stream first asks whether it may go on. A graph's copy has never been asked, so each
 * replay calls the function again. */
CUresult api::LaunchHostFunc(CUstream stream, CUhostFn function, void *argument)
{
	auto has_returned = [=, outcome = std::shared_future<void>()]() mutable {
		if (!outcome.valid()) {
			std::packaged_task<void()> task([=] { call(function, argument); });

			outcome = task.get_future();
			std::thread(std::move(task)).detach();
		}
		return outcome.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
	};

	if (!function)
		return CUDA_ERROR_INVALID_VALUE;
	return enqueue(stream, { [](AddressSpace &) { return CUDA_SUCCESS; }, has_returned });
}

} // namespace gpusim
