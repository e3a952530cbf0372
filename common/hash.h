/* FNV-1a, of 64 bits. Fingerprints are made with it, so it cannot change. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define HASH_START UINT64_C(0xcbf29ce484222325)

uint64_t hash_add(uint64_t hash, const void *data, size_t size);
