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

/* ---- The kernels' library ---- */

static const struct direct_kernels *loaded_kernels;
static struct error load_failure;

/* The library is installed beside this one. It is never unloaded, since its threads may outlive any one user. */
static void load_kernels(void)
{
	char path[PATH_MAX];

	path_beside_library(&loaded_kernels, DIRECT_KERNELS_FILE, path);

	void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
	const struct direct_kernels *kernels = library ? dlsym(library, DIRECT_KERNELS_SYMBOL) : NULL;
	if (!kernels)
		error_format(&load_failure, -ENOTSUP, "cannot load the kernels: %s", dlerror());
	else if (strcmp(kernels->build, MOED_BUILD_ID) != 0)
		error_format(&load_failure, -ENOTSUP, "%s is of build %s, and libmoe of " MOED_BUILD_ID, path,
			     kernels->build);
	else
		loaded_kernels = kernels;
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

static int open_direct(struct moe_client *client, struct error *err)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	if (!(client->features & MOE_FEATURE_DIRECT_CPU))
		return error_set(err, -ENOTSUP,
				 "the daemon lends no weights; it needs --direct, and layers on the CPU");
	pthread_once(&once, load_kernels);
	if (!loaded_kernels)
		return error_set(err, load_failure.code, "%s", load_failure.message);

	struct direct *direct = calloc(1, sizeof *direct);
	if (!direct)
		return error_no_memory(err);
	direct->client = client;
	direct->kernels = loaded_kernels;

	int r = open_log(direct, err);
	if (r < 0)
		free(direct);
	else
		client->direct = direct;
	return r;
}

static int open_context(struct direct *direct, const struct moe_direct_options *options, struct error *err)
{
	int r = direct->kernels->open_context(direct->family, options->threads, options->parallel, &direct->context,
					      err);
	if (r == 0)
		direct->log->threads = direct->context->threads;
	return r;
}

int direct_prepare(struct moe_client *client, struct error *err)
{
	struct error *failure = &client->direct_failure;

	if (!client->direct && (failure->code == -EAGAIN || failure->code == -ETIMEDOUT)) /* These may pass. */
		failure->code = 0;
	if (!failure->code && !client->direct)
		open_direct(client, failure);
	if (!failure->code && client->direct && !client->direct->context)
		open_context(client->direct, &client->direct_options, failure);
	return failure->code ? error_set(err, failure->code, "%s", failure->message) : 0;
}

int moe_direct_check(struct moe_client *client, struct moe_error *err)
{
	int r = client_check_process(client, as_error(err));
	if (r < 0)
		return r;
	pthread_mutex_lock(&client->direct_lock);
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

		if (lease->model == handle || lease->adapter == handle)
			lease_give_back(client->direct, lease);
	}
	pthread_mutex_unlock(&client->direct_lock);
}

/* Closing the models has given the leases back. A forked child has neither the threads nor the weights. */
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
