#include "client/direct/kernels.h"

#include "common/thread.h"
#include "kernels/cpu/adapter.h"
#include "kernels/cpu/context.h"
#include "kernels/cpu/pages.h"
#include "proto/build_id.h"

static int open_without_signals(const struct family *family, uint32_t threads, team_lender *lender,
				struct context **ret, struct error *err)
{
	const sigset_t before = signals_block_all();

	int r = cpu_context_open(family, threads, lender, ret, err);
	signals_restore(&before);
	return r;
}

static int open_context(const char *name, uint32_t threads, team_lender *lender, struct context **ret,
			struct error *err)
{
	struct family families[MAX_FAMILIES];

	for (size_t i = 0, n = family_list(families); i < n; i++)
		if (strcmp(families[i].name, name) == 0)
			return open_without_signals(&families[i], threads, lender, ret, err);
	return error_set(err, -ENOTSUP, "the daemon's %s kernels do not run in this process", name);
}

__attribute__((visibility("default"))) const struct direct_kernels moe_cpu_kernels = {
	MOED_BUILD_ID, open_context, pages_map_sealed, pages_unmap, layer_attach, adapter_attach,
};
