/* What a running kernel asks of the emulator. include/ gives these their CUDA names.
 *
 * `line` is the caller's source line: threads that meet must do so at the same one. */
#pragma once

#include <cstddef>
#include <cstdint>

#pragma GCC visibility push(hidden)

namespace gpusim
{

void sync_block(int line);
void sync_warp(uint32_t mask, int line);

/* Returns every lane's `value`. The array lasts until the caller's next warp instruction. */
const uint64_t *exchange(uint32_t mask, uint64_t value, int line);

/* Lets other threads get in first, and checks the access. The caller then has the bytes to itself. */
void begin_atomic(void *address, size_t bytes);

void *checked_copy(void *to, const void *from, size_t bytes);
void *checked_fill(void *to, int value, size_t bytes);

uint8_t *shared_base();
uint32_t shared_address_of(const void *pointer);

void async_copy(uint32_t shared, const void *global, uint32_t bytes);
void async_copy_word(uint32_t shared, const void *global);
void async_commit();
void async_wait(unsigned pending_groups);

/* Kernels use this to decode weights, so a result that needs rounding is a fault, unless it is subnormal. */
uint32_t exact_fma_bf16x2(uint32_t a, uint32_t b, uint32_t c);

void load_matrices(uint32_t (&r)[4], uint32_t shared, int line);
void multiply_bf16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, int line);
void multiply_f16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, int line);

/* ---- Of sm_90a ---- */

void sync_named(unsigned id, unsigned threads);
void mbarrier_init(uint32_t address, unsigned arrivals);
void mbarrier_arrive(uint32_t address, uint32_t expected_bytes);
void mbarrier_arrive_after_copies(uint32_t address);
void mbarrier_wait(uint32_t address, uint32_t parity);
void bulk_copy(uint32_t shared, const void *global, uint32_t bytes, uint32_t address);
void fence_proxy_async();
void prefetch_to_l2(const void *global, uint32_t bytes);

void await_turn();
void run_ahead();
void prefetch_line(const void *global);
void count_up(uint32_t *counter);
void await_count(const uint32_t *counter, uint32_t count);

struct Wgmma {
	float *sums;
	unsigned columns;
	enum Type {
		BF16,
		F16,
		E4M3
	} type;
	const uint32_t *a_registers; /* or null, for the descriptor */
	uint64_t a, b;
	bool overwrites = false;
};

void wgmma(const Wgmma &op, int line);
void wgmma_fence(int line);
void wgmma_commit(int line);
void wgmma_wait(unsigned pending_groups, int line);

} // namespace gpusim

#pragma GCC visibility pop
