/* What a test shares with a daemon that has inject.c linked in, through the file that $MOED_FAULTS names. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#define MAX_SITES 16384

enum fault {
	FAULT_NONE,
	FAULT_MEMORY, /* malloc() and its kin in any library, mmap() and memfd_create() */
	FAULT_DRIVER,
};

struct faults {
	/* The next call of this kind from a site that has not failed yet fails, and this goes back to FAULT_NONE. */
	_Atomic enum fault armed;
	atomic_uint n_sites;
	_Atomic uint64_t sites[MAX_SITES];

	/* Taken and not given back. */
	atomic_long mapped_bytes, driver_objects;
};
