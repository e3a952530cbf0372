/* The 64-bit FNV-1a hash. Fingerprints are made with it, so it cannot change. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "common/error.h"

#define HASH_START UINT64_C(0xcbf29ce484222325)

uint64_t hash_add(uint64_t hash, const void *data, size_t size);

/* Adds the bytes of the running program. The program holds the kernels, so the result identifies their build. */
int hash_add_program(uint64_t hash, uint64_t *ret, struct error *err);
