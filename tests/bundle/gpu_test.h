/* What tests of a driver share. */
#pragma once

#include <stdbool.h>
#include <stdio.h>
#include <sys/types.h>

#include "tests/bundle/probe_launch.h"
#include "tests/support/runner.h"

/* The size that can be shared without exposing a neighbour. */
enum {
	BLOCK_BYTES = 2 << 20,
	WORDS = 1000,
	WORDS_BYTES = WORDS * sizeof(uint32_t)
};

#define EXPECT(expected, call) expect_result(expected, call, #call, __FILE__, __LINE__)
#define OK(call) EXPECT(CUDA_SUCCESS, call)
#define REFUSED(call) ck_assert_msg((call) != CUDA_SUCCESS, "%s succeeded", #call)

void expect_result(CUresult expected, CUresult result, const char *call, const char *file, int line);

/* Set by gpu_start(). */
extern CUfunction probe;
extern CUstream stream;

void gpu_start(void);
CUdeviceptr device_alloc(size_t size);
uint32_t *pinned_alloc(size_t size, CUdeviceptr *ret_device);
uint32_t *register_memfd(int fd, CUdeviceptr *ret_device); /* It has BLOCK_BYTES. */
CUevent shared_event(void);
CUmemGenericAllocationHandle vmm_create(size_t size);
CUdeviceptr vmm_map(CUmemGenericAllocationHandle handle, size_t size);

/* These work on WORDS words that count up from `first`. Only add_words() returns before it is done. */
void put_words(CUdeviceptr address, uint32_t first);
void add_words(CUdeviceptr address, uint32_t addend);
void expect_words(CUdeviceptr address, uint32_t first);

/* Holds `stream` up until open_gate(). Launch every kernel once before: loading one may wait for all streams. */
uint32_t *close_gate(void);
void open_gate(uint32_t *gate);

/* A second process. Start it before touching CUDA, which does not survive a fork. */
void peer_start(void (*body)(void));
void peer_finish(void);
void peer_signal(int signal);

/* Between the two processes; either may call these. */
void tell(const void *data, size_t size);
void hear(void *data, size_t size);
void tell_fd(int fd);
int hear_fd(void);
/* Returns once the other process has called it too. */
void meet(void);

/* The exporter's and the importer's side of passing a legacy handle. */
void tell_memory(CUdeviceptr address);
CUdeviceptr hear_memory(void);

/* With CK_FORK each test has a new process, and so starts without CUDA. Returns the exit status. */
int run_tests(const char *name, const TTest *const *tests, size_t count, enum fork_status forking);
