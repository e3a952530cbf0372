/* Sets a connection up for direct calls, and takes that down again. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "client/lib/direct.h"
#include "common/beside.h"
#include "proto/build_id.h"

#define POLICY_VARIABLE "MOED_DIRECT"

/* ---- The kernels' libraries ---- */

/* A library is installed beside this one. It is never unloaded, since its threads may outlive any one user. */
struct kernel_library {
	const char *file, *symbol;
	pthread_once_t once;
	const void *kernels; /* The struct starts with the name of its build. */
	struct error failure;
};

static struct kernel_library cpu_library = { DIRECT_KERNELS_FILE, DIRECT_KERNELS_SYMBOL, PTHREAD_ONCE_INIT };
static struct kernel_library gpu_library = { GPU_KERNELS_FILE, GPU_KERNELS_SYMBOL, PTHREAD_ONCE_INIT };

static void load_library(struct kernel_library *library)
{
	char path[PATH_MAX];

	path_beside_library(library, library->file, path);

	void *handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
	const char *const *build = handle ? dlsym(handle, library->symbol) : NULL;
	if (!build)
		error_format(&library->failure, -ENOTSUP, "cannot load the kernels: %s", dlerror());
	else if (strcmp(*build, MOED_BUILD_ID) != 0)
		error_format(&library->failure, -ENOTSUP, "%s is of build %s, and libmoe of " MOED_BUILD_ID, path,
			     *build);
	else
		library->kernels = build;
}

static void load_cpu_library(void)
{
	load_library(&cpu_library);
}

static void load_gpu_library(void)
{
	load_library(&gpu_library);
}

static int need_library(struct kernel_library *library, void (*load)(void), struct error *err)
{
	pthread_once(&library->once, load);
	return library->kernels ? 0 : error_set(err, library->failure.code, "%s", library->failure.message);
}

/* ---- The CPU's weights ---- */

static int map_for_cpu(struct image_mapper *mapper, int fd, const Moe__Image *image, bool is_adapter,
		       struct borrowed *ret, struct error *err)
{
	const struct direct_kernels *kernels = container_of(mapper, struct direct, cpu_mapper)->kernels;

	int r = kernels->map(fd, &ret->image, err);
	if (r < 0)
		return r;
	if (is_adapter)
		ret->weights = kernels->attach_adapter(&ret->image);
	else
		ret->weights = kernels->attach_layer(&ret->image);
	return ret->weights ? 0 : error_no_memory(err);
}

static void unmap_for_cpu(struct image_mapper *mapper, const struct memory *image)
{
	container_of(mapper, struct direct, cpu_mapper)->kernels->unmap(image);
}

/* ---- Opening ---- */

static int open_log(struct direct *direct, struct error *err)
{
	Moe__OpenLog open = MOE__OPEN_LOG__INIT;
	struct rpc rpc;

	open.build = MOED_BUILD_ID;

	int r = rpc_call_for_fd(direct->client, COMMAND(OPEN_LOG, open_log, &open), MOE__REPLY__BODY_CALL_LOG,
				MOE_NO_WAIT, &rpc, err);
	if (r < 0)
		return r;
	snprintf(direct->family, sizeof direct->family, "%s", rpc.reply->call_log->kernels);

	const int fd = rpc_take_fd(direct->client, &rpc, err);
	if (fd < 0)
		return fd;
	r = map_shared_memory(fd, sizeof *direct->log, (void **)&direct->log, err);
	close(fd);
	return r;
}

static int need_log(struct moe_client *client, struct error *err)
{
	if (client->direct)
		return 0;

	struct direct *direct = calloc(1, sizeof *direct);
	if (!direct)
		return error_no_memory(err);
	direct->client = client;
	direct->cpu_mapper = (struct image_mapper){ map_for_cpu, unmap_for_cpu };

	int r = open_log(direct, err);
	if (r < 0)
		free(direct);
	else
		client->direct = direct;
	return r;
}

static int open_context(struct moe_client *client, struct error *err)
{
	const struct moe_direct_options *options = &client->direct_options;

	if (!(client->features & MOE_FEATURE_DIRECT_CPU))
		return error_set(
			err, -ENOTSUP,
			"the daemon lends no weights; it needs --direct, and layers on a device that this covers");

	int r = need_library(&cpu_library, load_cpu_library, err);
	if (r == 0)
		r = need_log(client, err);
	if (r != 0)
		return r;

	struct direct *direct = client->direct;
	direct->kernels = cpu_library.kernels;
	r = direct->kernels->open_context(direct->family, options->threads, options->parallel, &direct->context, err);
	if (r == 0)
		direct->log->threads = direct->context->threads;
	return r;
}

int direct_prepare(struct moe_client *client, struct error *err)
{
	struct error *failure = &client->direct_failure;

	if (!client->direct && (failure->code == -EAGAIN || failure->code == -ETIMEDOUT)) /* These may pass. */
		failure->code = 0;
	if (!failure->code && !(client->direct && client->direct->context))
		open_context(client, failure);
	return failure->code ? error_set(err, failure->code, "%s", failure->message) : 0;
}

int direct_prepare_gpu(struct moe_client *client, const struct gpu_kernels **ret, struct error *err)
{
	int r = need_library(&gpu_library, load_gpu_library, err);

	*ret = gpu_library.kernels;
	return r < 0 ? r : need_log(client, err);
}

int moe_direct_check(struct moe_client *client, struct moe_error *err)
{
	int r = client_check_process(client, as_error(err));
	if (r < 0)
		return r;
	pthread_mutex_lock(&client->direct_lock);
	if (client->features & MOE_FEATURE_DIRECT_GPU && !(client->features & MOE_FEATURE_DIRECT_CPU))
		r = direct_prepare_gpu(client, &(const struct gpu_kernels *){ NULL }, as_error(err));
	else
		r = direct_prepare(client, as_error(err));
	pthread_mutex_unlock(&client->direct_lock);
	return r;
}

/* ---- Closing ---- */

static void close_context(struct direct *direct)
{
	if (direct && direct->context) {
		direct->context->ops->close(direct->context);
		direct->context = NULL;
	}
}

void direct_forget(struct moe_client *client, uint64_t handle)
{
	if (client_check_process(client, NULL) < 0)
		return;
	pthread_mutex_lock(&client->direct_lock);
	for (uint32_t i = 0; client->direct && i < client->direct->n_leases; i++) {
		struct lease *lease = &client->direct->leases[i];

		if (lease->mapper == &client->direct->cpu_mapper &&
		    (lease->model == handle || lease->adapter == handle))
			lease_give_back(client->direct, lease);
	}
	pthread_mutex_unlock(&client->direct_lock);
}

/* Closing the models and the mailboxes has given the leases back. A forked child has neither the threads nor the
 * weights. */
void direct_close(struct moe_client *client)
{
	if (!client->direct)
		return;
	if (client_check_process(client, NULL) == 0)
		close_context(client->direct);
	munmap(client->direct->log, sizeof *client->direct->log);
	free(client->direct->adapters);
	free(client->direct);
}

/* ---- Options ---- */

int direct_read_environment(struct moe_client *client, struct error *err)
{
	static const char *const names[] = {
		[MOE_DIRECT_AUTO] = "auto", [MOE_DIRECT_ALWAYS] = "always", [MOE_DIRECT_NEVER] = "never"
	};
	const char *given = getenv(POLICY_VARIABLE);

	for (uint32_t policy = MOE_DIRECT_AUTO; policy < ARRAY_SIZE(names); policy++) {
		if (!given || !*given || strcmp(given, names[policy]) == 0) {
			client->direct_options.policy = client->default_policy = policy;
			return 0;
		}
	}
	return error_set(err, -EINVAL, POLICY_VARIABLE " is '%s', and must be auto, always or never", given);
}

int moe_direct_configure(struct moe_client *client, const struct moe_direct_options *options, struct moe_error *err)
{
	struct moe_direct_options wanted, *own = &client->direct_options;

	int r = client_check_process(client, as_error(err));
	if (r == 0)
		r = copy_sized(&wanted, sizeof wanted, SIZE_UP_TO(struct moe_direct_options, parallel), options,
			       "moe_direct_options", as_error(err));
	if (r != 0)
		return r;
	if (wanted.policy > MOE_DIRECT_NEVER)
		return error_set(as_error(err), -ENOTSUP, "unknown policy %u for direct calls", wanted.policy);
	if (wanted.threads > TEAM_MAX_THREADS)
		return error_set(as_error(err), -EINVAL, "%u threads are too many: the limit is %d", wanted.threads,
				 TEAM_MAX_THREADS);
	if (wanted.policy == MOE_DIRECT_DEFAULT)
		wanted.policy = client->default_policy;

	pthread_mutex_lock(&client->direct_lock);
	if (client->direct && (wanted.threads != own->threads || wanted.parallel != own->parallel)) {
		close_context(client->direct);
		client->direct_failure.code = 0;
	}
	*own = wanted;
	pthread_mutex_unlock(&client->direct_lock);
	return 0;
}
