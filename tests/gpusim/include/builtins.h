/* What nvcc gives a kernel without being asked. Vector types and conversions of narrow floats are the toolkit's own. */
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>
#include <type_traits>

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <vector_functions.h>

#include "tests/gpusim/emulator/device.h"

#undef __global__
#undef __launch_bounds__
#ifdef GPUSIM_LIST_KERNELS /* marks for wrap_kernels.py */
#define __global__ GPUSIM_KERNEL
#define GPUSIM_FIRST(first, ...) first
#define __launch_bounds__(...) GPUSIM_BOUND GPUSIM_FIRST(__VA_ARGS__, 0) GPUSIM_END
#else
#define __global__
#define __launch_bounds__(...)
#endif

/* The toolkit defines this away, which would silently give each thread its own copy. */
#undef __shared__
#define __shared__ static_assert(false, "only dynamic shared memory is emulated");
#undef __grid_constant__
#define __grid_constant__

/* Forcing it would more than double the time that the kernels take to compile, and they would run no faster. */
#undef __forceinline__
#define __forceinline__ inline

#define CALL_SITE int line = __builtin_LINE()

/* Constant for as long as a thread lives, which lets the compiler keep them in registers and skip the access hooks. */
#pragma GCC visibility push(hidden)
extern const uint3 threadIdx asm("gpusim_thread_index"), blockIdx asm("gpusim_block_index");
extern const uint3 blockDim asm("gpusim_block_size"), gridDim asm("gpusim_grid_size");
#pragma GCC visibility pop
constexpr int warpSize = 32;

/* The compiler reports no accesses for these, even where it expands them in place. */
#define memcpy gpusim::checked_copy
#define memset gpusim::checked_fill

namespace gpusim
{

template <class T>
using Same = std::enable_if_t<true, T>; /* keeps an argument out of type deduction */

template <class T>
using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>>;

template <class To, class From>
inline To bit_cast(const From &from)
{
	static_assert(sizeof(To) == sizeof(From));
	To to;
	__builtin_memcpy(static_cast<void *>(&to), &from, sizeof to);
	return to;
}

inline int lane()
{
	return static_cast<int>(threadIdx.x % warpSize);
}

template <class T>
__attribute__((no_sanitize("thread"), noinline)) T peek(const T *address)
{
	return *address;
}

/* `source` counts within the caller's group of `width` lanes; outside it, a lane keeps its own value. */
template <class T>
inline T shuffle(uint32_t mask, T value, int source, int width, int line)
{
	int from = source >= 0 && source < width ? lane() / width * width + source : lane();
	return bit_cast<T>(static_cast<Bits<T>>(peek(exchange(mask, bit_cast<Bits<T>>(value), line) + from)));
}

__attribute__((no_sanitize("thread"), noinline)) inline uint32_t lanes_with(const uint64_t *values, uint64_t value)
{
	uint32_t lanes = 0;
	for (int i = 0; i < warpSize; i++)
		lanes |= uint32_t{ values[i] == value } << i;
	return lanes;
}

__attribute__((no_sanitize("thread"), noinline)) inline uint64_t largest(const uint64_t *values)
{
	uint64_t most = 0;
	for (int i = 0; i < warpSize; i++)
		most = values[i] > most ? values[i] : most;
	return most;
}

template <class T, class Update>
__attribute__((no_sanitize("thread"), noinline)) T atomic(T *address, Update update)
{
	static_assert(std::is_integral_v<T>, "floating-point atomics would make results depend on the schedule");
	begin_atomic(address, sizeof(T));
	T old = *address;
	*address = update(old);
	return old;
}

} // namespace gpusim

/* Synchronisation */

inline void __syncthreads(CALL_SITE)
{
	gpusim::sync_block(line);
}

inline void __syncwarp(uint32_t mask = ~0U, CALL_SITE)
{
	gpusim::sync_warp(mask, line);
}

/* Threads take turns on one core, so memory is always in order. */
inline void __threadfence()
{
}

inline void __threadfence_system()
{
}

/* Shuffles and votes */

template <class T>
inline T __shfl_sync(uint32_t mask, T value, int source, int width = warpSize, CALL_SITE)
{
	return gpusim::shuffle(mask, value, source & (width - 1), width, line);
}

template <class T>
inline T __shfl_up_sync(uint32_t mask, T value, unsigned delta, int width = warpSize, CALL_SITE)
{
	return gpusim::shuffle(mask, value, gpusim::lane() % width - static_cast<int>(delta), width, line);
}

template <class T>
inline T __shfl_down_sync(uint32_t mask, T value, unsigned delta, int width = warpSize, CALL_SITE)
{
	return gpusim::shuffle(mask, value, gpusim::lane() % width + static_cast<int>(delta), width, line);
}

/* Alone among the shuffles, this one can read from an earlier group. */
template <class T>
inline T __shfl_xor_sync(uint32_t mask, T value, int lane_mask, int width = warpSize, CALL_SITE)
{
	int self = gpusim::lane(), source = self ^ lane_mask;
	return gpusim::shuffle(mask, value, source / width > self / width ? self : source, warpSize, line);
}

inline uint32_t __ballot_sync(uint32_t mask, int predicate, CALL_SITE)
{
	return gpusim::lanes_with(gpusim::exchange(mask, predicate != 0, line), 1);
}

inline int __any_sync(uint32_t mask, int predicate, CALL_SITE)
{
	return __ballot_sync(mask, predicate, line) != 0;
}

inline int __all_sync(uint32_t mask, int predicate, CALL_SITE)
{
	return __ballot_sync(mask, predicate, line) == mask;
}

template <class T>
inline uint32_t __match_any_sync(uint32_t mask, T value, CALL_SITE)
{
	auto bits = gpusim::bit_cast<gpusim::Bits<T>>(value);
	return gpusim::lanes_with(gpusim::exchange(mask, bits, line), bits);
}

inline uint32_t __reduce_max_sync(uint32_t mask, uint32_t value, CALL_SITE)
{
	return gpusim::largest(gpusim::exchange(mask, value, line));
}

inline uint32_t __reduce_min_sync(uint32_t mask, uint32_t value, CALL_SITE)
{
	return ~__reduce_max_sync(mask, ~value, line);
}

/* Arithmetic */

template <class A, class B, class T = std::common_type_t<A, B>>
inline T min(A a, B b)
{
	if constexpr (std::is_floating_point_v<T>)
		return fmin(T(a), T(b));
	else
		return T(b) < T(a) ? b : a;
}

template <class A, class B, class T = std::common_type_t<A, B>>
inline T max(A a, B b)
{
	if constexpr (std::is_floating_point_v<T>)
		return fmax(T(a), T(b));
	else
		return T(b) > T(a) ? b : a;
}

inline int __popc(uint32_t x)
{
	return __builtin_popcount(x);
}

inline int __ffs(int x)
{
	return __builtin_ffs(x);
}

inline int __clz(int x)
{
	return x ? __builtin_clz(x) : 32;
}

inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift)
{
	return static_cast<uint32_t>((uint64_t{ high } << 32 | low) >> (shift & 31));
}

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector)
{
	uint32_t result = 0;
	for (int i = 0; i < 4; i++)
		result |= uint32_t{ uint8_t((uint64_t{ high } << 32 | low) >> (selector >> 4 * i & 7) * 8) } << 8 * i;
	return result;
}

#define GPUSIM_BIT_CAST(name, To, From)                                                                                \
	inline To name(From x)                                                                                         \
	{                                                                                                              \
		return gpusim::bit_cast<To>(x);                                                                        \
	}

GPUSIM_BIT_CAST(__float_as_uint, uint32_t, float)
GPUSIM_BIT_CAST(__float_as_int, int, float)
GPUSIM_BIT_CAST(__uint_as_float, float, uint32_t)
GPUSIM_BIT_CAST(__int_as_float, float, int)

#define GPUSIM_ROUNDED(name, expression)                                                                               \
	inline float name(float a, float b)                                                                            \
	{                                                                                                              \
		return expression;                                                                                     \
	}

GPUSIM_ROUNDED(__fadd_rn, (a + b))
GPUSIM_ROUNDED(__fsub_rn, (a - b))
GPUSIM_ROUNDED(__fmul_rn, (a * b))
GPUSIM_ROUNDED(__fdiv_rn, (a / b))
GPUSIM_ROUNDED(__fdividef, (a / b))

/* Macros, because glibc declares some of these names for itself. */
#define __fmaf_rn fmaf
#define __expf expf
#define __logf logf

/* Memory */

template <class T>
inline T __ldg(const T *address)
{
	return *address;
}

#define GPUSIM_ATOMIC(name, expression)                                                                                \
	template <class T>                                                                                             \
	inline T name(T *address, gpusim::Same<T> value) /* NOLINT(bugprone-macro-parentheses): T is a type */         \
	{                                                                                                              \
		return gpusim::atomic(address, [value]([[maybe_unused]] T old) { return T(expression); });             \
	}

GPUSIM_ATOMIC(atomicAdd, std::make_unsigned_t<T>(old) + value)
GPUSIM_ATOMIC(atomicSub, std::make_unsigned_t<T>(old) - value)
GPUSIM_ATOMIC(atomicMin, min(old, value))
GPUSIM_ATOMIC(atomicMax, max(old, value))
GPUSIM_ATOMIC(atomicAnd, (old & value))
GPUSIM_ATOMIC(atomicOr, (old | value))
GPUSIM_ATOMIC(atomicXor, (old ^ value))
GPUSIM_ATOMIC(atomicExch, value)

template <class T>
inline T atomicCAS(T *address, gpusim::Same<T> expected, gpusim::Same<T> value)
{
	return gpusim::atomic(address, [=](T old) { return old == expected ? value : old; });
}
