/* A graph is the operations that its streams have captured. A launch queues copies of them on one stream, in a seeded
 * order that keeps only what they were made to wait for. */
#include "tests/gpusim/driver/driver.h"
#include "tests/gpusim/emulator/random.h"

namespace gpusim
{
namespace
{

using Graph = std::vector<Capture::Node>;

struct Graphs {
	Handles<CUgraph, Graph> captured;
	Handles<CUgraphExec, Graph> instantiated;
	Random random{ knob("GPUSIM_SEED", 1) };
};

Graphs &graphs()
{
	return the<Graphs>();
}

/* Whether the point comes after every operation of its capture. An operation waits only for earlier ones. */
bool joins_all(const CapturePoint &point)
{
	const Graph &nodes = point.capture->nodes;
	std::set<size_t> reached = point.after;

	for (size_t i = nodes.size(); i-- > 0;) {
		if (!reached.count(i))
			return false;
		reached.insert(nodes[i].after.begin(), nodes[i].after.end());
	}
	return true;
}

std::vector<size_t> choose_order(const Graph &graph)
{
	std::vector<std::vector<size_t>> followers(graph.size());
	std::vector<size_t> awaited(graph.size()), ready, order;

	for (size_t i = 0; i < graph.size(); i++) {
		awaited[i] = graph[i].after.size();
		for (size_t earlier : graph[i].after)
			followers[earlier].push_back(i);
		if (!awaited[i])
			ready.push_back(i);
	}
	while (!ready.empty()) {
		std::swap(ready[graphs().random.below(ready.size())], ready.back());
		order.push_back(ready.back());
		ready.pop_back();
		for (size_t follower : followers[order.back()])
			if (--awaited[follower] == 0)
				ready.push_back(follower);
	}
	return order;
}

} // namespace

void reset_graphs()
{
	graphs().captured.objects.clear();
	graphs().instantiated.objects.clear();
}

CUresult refuse_capture(CUstream handle)
{
	std::optional<CapturePoint> *capture = capture_of(handle);

	return capture && *capture ? (*capture)->invalidate() : CUDA_SUCCESS;
}

CUresult join_capture(CUstream handle, const CapturePoint &point)
{
	std::optional<CapturePoint> *own = capture_of(handle);

	if (!own)
		return CUDA_ERROR_INVALID_HANDLE;
	if (point.capture->has_ended || !handle || handle == CU_STREAM_LEGACY)
		return CUDA_ERROR_INVALID_VALUE;
	if (!*own)
		*own = point;
	if ((*own)->capture != point.capture)
		return (*own)->invalidate(CUDA_ERROR_STREAM_CAPTURE_MERGE);
	(*own)->after.insert(point.after.begin(), point.after.end());
	return CUDA_SUCCESS;
}

CUresult api::StreamBeginCapture(CUstream handle, CUstreamCaptureMode mode)
{
	std::optional<CapturePoint> *capture = capture_of(handle);

	if (!capture)
		return CUDA_ERROR_INVALID_HANDLE;
	if (mode > CU_STREAM_CAPTURE_MODE_RELAXED)
		return CUDA_ERROR_INVALID_VALUE;
	if (!handle || handle == CU_STREAM_LEGACY)
		return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
	if (*capture)
		return CUDA_ERROR_ILLEGAL_STATE;
	*capture = CapturePoint{ std::make_shared<Capture>(Capture{ handle }) };
	return CUDA_SUCCESS;
}

CUresult api::StreamIsCapturing(CUstream handle, CUstreamCaptureStatus *ret)
{
	const std::optional<CapturePoint> *capture = capture_of(handle);

	if (!capture)
		return CUDA_ERROR_INVALID_HANDLE;
	if (*capture)
		*ret = (*capture)->capture->is_valid ? CU_STREAM_CAPTURE_STATUS_ACTIVE
						     : CU_STREAM_CAPTURE_STATUS_INVALIDATED;
	else
		*ret = CU_STREAM_CAPTURE_STATUS_NONE;
	return CUDA_SUCCESS;
}

CUresult api::StreamEndCapture(CUstream handle, CUgraph *ret)
{
	std::optional<CapturePoint> *capture = capture_of(handle);

	if (!capture)
		return CUDA_ERROR_INVALID_HANDLE;
	if (!*capture)
		return CUDA_ERROR_ILLEGAL_STATE;

	const CapturePoint end = **capture;
	*ret = nullptr;
	if (end.capture->origin != handle)
		return (*capture)->invalidate(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
	end_capture(*end.capture);
	if (!end.capture->is_valid)
		return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
	if (!joins_all(end))
		return CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
	*ret = graphs().captured.add(std::make_shared<Graph>(std::move(end.capture->nodes)));
	return CUDA_SUCCESS;
}

CUresult api::GraphInstantiateWithFlags(CUgraphExec *ret, CUgraph handle, unsigned long long flags)
{
	auto graph = graphs().captured.find(handle);

	if (!graph || flags)
		return CUDA_ERROR_INVALID_VALUE;
	*ret = graphs().instantiated.add(graph);
	return CUDA_SUCCESS;
}

CUresult api::GraphLaunch(CUgraphExec handle, CUstream stream)
{
	auto graph = graphs().instantiated.find(handle);

	if (!graph)
		return CUDA_ERROR_INVALID_VALUE;
	if (CUresult result = refuse_capture(stream))
		return result;
	for (size_t i : choose_order(*graph))
		if (CUresult result = enqueue(stream, (*graph)[i].operation))
			return result;
	return CUDA_SUCCESS;
}

CUresult api::GraphExecDestroy(CUgraphExec handle)
{
	return graphs().instantiated.objects.erase(handle) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult api::GraphDestroy(CUgraph handle)
{
	return graphs().captured.objects.erase(handle) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

} // namespace gpusim
