/* A graph is the list of operations that one stream has captured, and a launch queues copies of them. */
#include "tests/gpusim/driver/driver.h"

namespace gpusim
{
namespace
{

using Graph = std::vector<Operation>;

struct Graphs {
	Handles<CUgraph, Graph> captured;
	Handles<CUgraphExec, Graph> instantiated;
};

Graphs &graphs()
{
	return the<Graphs>();
}

} // namespace

void reset_graphs()
{
	graphs().captured.objects.clear();
	graphs().instantiated.objects.clear();
}

CUresult refuse_capture(CUstream handle)
{
	std::optional<Capture> *capture = capture_of(handle);

	return capture && *capture ? (*capture)->invalidate() : CUDA_SUCCESS;
}

CUresult api::StreamBeginCapture(CUstream handle, CUstreamCaptureMode mode)
{
	std::optional<Capture> *capture = capture_of(handle);

	if (!capture)
		return CUDA_ERROR_INVALID_HANDLE;
	if (mode > CU_STREAM_CAPTURE_MODE_RELAXED)
		return CUDA_ERROR_INVALID_VALUE;
	if (!handle || handle == CU_STREAM_LEGACY)
		return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
	if (*capture)
		return CUDA_ERROR_ILLEGAL_STATE;
	*capture = Capture{};
	return CUDA_SUCCESS;
}

CUresult api::StreamIsCapturing(CUstream handle, CUstreamCaptureStatus *ret)
{
	const std::optional<Capture> *capture = capture_of(handle);

	if (!capture)
		return CUDA_ERROR_INVALID_HANDLE;
	if (*capture)
		*ret = (*capture)->is_valid ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_INVALIDATED;
	else
		*ret = CU_STREAM_CAPTURE_STATUS_NONE;
	return CUDA_SUCCESS;
}

CUresult api::StreamEndCapture(CUstream handle, CUgraph *ret)
{
	std::optional<Capture> *capture = capture_of(handle);

	if (!capture)
		return CUDA_ERROR_INVALID_HANDLE;
	if (!*capture)
		return CUDA_ERROR_ILLEGAL_STATE;

	Capture ended = *std::exchange(*capture, std::nullopt);
	*ret = ended.is_valid ? graphs().captured.add(std::make_shared<Graph>(std::move(ended.operations))) : nullptr;
	return ended.is_valid ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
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
	for (const Operation &operation : *graph)
		if (CUresult result = enqueue(stream, operation))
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
