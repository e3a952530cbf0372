/* What this process may have of the machine, by the kernel's files. `root` goes before their paths: "" but in tests. */
#pragma once

#include <stdint.h>

/* The bytes that can still be allocated and touched without swapping, within every control group that holds this
 * process. Cached files count as free. */
uint64_t machine_free_memory(const char *root);
