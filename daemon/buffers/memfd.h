/* A memfd is the host memory that the daemon shares with a client. */
#pragma once

#include <stdint.h>

#include "common/error.h"

/* Returns the descriptor of `size` zeroed bytes that nobody can resize. */
int memfd_make(uint64_t size, struct error *err);

/* As memfd_make(), and also maps the memory. */
int memfd_make_mapped(uint64_t size, void **ret, struct error *err);

/* Checks that nothing a client does to its descriptor later can crash the daemon, and gives the memfd's size. */
int memfd_check(int fd, uint64_t *ret_size, struct error *err);
