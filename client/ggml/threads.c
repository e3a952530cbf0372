#include "client/ggml/threads.h"

#include <dlfcn.h>
#include <pthread.h>

#include "client/ggml/abi.h"

static struct moe_direct_options lending = { sizeof lending };

/* A process may have several OpenMP runtimes. The right one is among the dependencies of the CPU back end's library. */
static void find_runtime(void)
{
	ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
	Dl_info info;

	void *library = cpu && dladdr((void *)cpu->iface.get_name, &info)
				? dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD)
				: NULL;
	if (library) /* The handle stays open, so that the function stays loaded. */
		lending.parallel = dlsym(library, "GOMP_parallel");
}

struct moe_direct_options threads_lend(int count)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, find_runtime);
	return (struct moe_direct_options){ lending.size, .threads = (uint32_t)count, lending.parallel };
}
