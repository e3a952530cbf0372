/* Stream memory operations, which write a word or wait for one. GPUSIM_BREAK=cuName:idle makes one do nothing. */
#include "tests/gpusim/driver/memory.h"

namespace gpusim
{
namespace
{

constexpr unsigned MAX_BATCH = 255;

template <class Word>
bool is_word(CUdeviceptr address)
{
	return address % sizeof(Word) == 0 && find_accessible(address, sizeof(Word));
}

template <class Word>
bool satisfies(Word now, Word value, unsigned condition)
{
	switch (condition) {
	case CU_STREAM_WAIT_VALUE_GEQ:
		return static_cast<std::make_signed_t<Word>>(now - value) >= 0;
	case CU_STREAM_WAIT_VALUE_EQ:
		return now == value;
	case CU_STREAM_WAIT_VALUE_AND:
		return (now & value) != 0;
	default:
		return static_cast<Word>(~(now | value)) != 0;
	}
}

template <class Word>
CUresult wait_for_word(const char *name, CUstream stream, CUdeviceptr address, Word value, unsigned flags)
{
	if (!is_word<Word>(address) || flags > CU_STREAM_WAIT_VALUE_NOR)
		return CUDA_ERROR_INVALID_VALUE;
	if (breakage_of(name) == Breakage::IDLE)
		return CUDA_SUCCESS;

	auto satisfied = [=] {
		const Region *region = find_accessible(address, sizeof value);
		if (!region)
			return true; /* to fault below */
		AddressSpace memory({ region->range });
		memory.reach(address, sizeof value);
		return satisfies(__atomic_load_n(reinterpret_cast<Word *>(address), __ATOMIC_ACQUIRE), value, flags);
	};
	return enqueue(stream,
		       { [=](AddressSpace &memory) { return reach(memory, address, sizeof value); }, satisfied });
}

Operation write_word(CUdeviceptr address, uint32_t value)
{
	return { [=](AddressSpace &memory) {
		CUresult result = reach_to_write(memory, address, sizeof value);
		if (result == CUDA_SUCCESS)
			__atomic_store_n(reinterpret_cast<uint32_t *>(address), value, __ATOMIC_RELEASE);
		return result;
	} };
}

} // namespace

CUresult api::StreamWaitValue32(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned flags)
{
	return wait_for_word("cuStreamWaitValue32", stream, address, value, flags);
}

CUresult api::StreamWaitValue64(CUstream stream, CUdeviceptr address, cuuint64_t value, unsigned flags)
{
	return wait_for_word("cuStreamWaitValue64", stream, address, value, flags);
}

/* Only 32-bit writes are modelled. Each is an operation of its own, so others can see the first without the second. */
CUresult api::StreamBatchMemOp(CUstream stream, unsigned count, CUstreamBatchMemOpParams *batch, unsigned flags)
{
	if (count > MAX_BATCH || flags)
		return CUDA_ERROR_INVALID_VALUE;
	for (unsigned i = 0; i < count; i++) {
		if (batch[i].operation != CU_STREAM_MEM_OP_WRITE_VALUE_32)
			return CUDA_ERROR_NOT_SUPPORTED;
		if (!is_word<uint32_t>(batch[i].writeValue.address) || batch[i].writeValue.flags)
			return CUDA_ERROR_INVALID_VALUE;
	}
	if (breakage_of("cuStreamBatchMemOp") == Breakage::IDLE)
		return CUDA_SUCCESS;
	for (unsigned i = 0; i < count; i++)
		if (CUresult result =
			    enqueue(stream, write_word(batch[i].writeValue.address, batch[i].writeValue.value)))
			return result;
	return CUDA_SUCCESS;
}

} // namespace gpusim
