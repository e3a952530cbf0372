/* libmoe-cpu.so holds the daemon's CPU kernels, for a client that runs layers itself. libmoe loads it when it first
 * needs it, and uses it only if both are of the daemon's build. So all that lasts of this interface is its one symbol,
 * and the first field of that. */
#pragma once

#include "kernels/backend.h"
#include "kernels/cpu/team.h"

#define DIRECT_KERNELS_FILE "libmoe-cpu.so"
#define DIRECT_KERNELS_SYMBOL "moe_cpu_kernels"

struct direct_kernels {
	const char *build;
	int (*open_context)(const char *family, uint32_t threads, team_lender *lender, struct context **ret,
			    struct error *err);

	/* These are as in kernels/cpu/pages.h and layer.h. */
	int (*map)(int fd, struct memory *ret, struct error *err);
	void (*unmap)(const struct memory *image);
	struct backend_layer *(*attach_layer)(const struct memory *image);
	struct backend_adapter *(*attach_adapter)(const struct memory *image);
};
