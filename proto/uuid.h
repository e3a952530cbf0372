/* Processes number GPUs differently, so the protocol names a GPU by its UUID. */
#pragma once

#include <stdint.h>

#define GPU_UUID_SIZE 16

struct uuid_text {
	char text[sizeof "GPU-01234567-89ab-cdef-0123-456789abcdef"];
};

/* Formats a UUID as nvidia-smi prints it. */
struct uuid_text uuid_format(const uint8_t uuid[GPU_UUID_SIZE]);
