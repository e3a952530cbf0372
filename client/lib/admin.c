/* Changing what the daemon serves. */
#include "client/lib/client.h"

static int order(struct moe_client *client, Moe__Command *command, char **ret, struct error *err)
{
	struct rpc rpc = RPC_INIT;

	int r = rpc_start(client, &rpc, command, -1, err);
	if (r == 0)
		r = rpc_finish_slowly(client, &rpc, MOE__REPLY__BODY_DOCUMENT, err);
	if (r == 0 && ret)
		r = copy_json(rpc.reply->document, ret, err);
	rpc_clear(client, &rpc);
	return r;
}

static int read_source(const struct moe_source *given, Moe__Source *ret, struct error *err)
{
	struct moe_source source;

	int r = copy_sized(&source, sizeof source, SIZE_UP_TO(struct moe_source, folder), given, "moe_source", err);
	if (r < 0)
		return r;
	if (source.flags)
		return error_set(err, -ENOTSUP, "libmoe " MOED_VERSION " does not know the flags %#x", source.flags);
	if (source.adapter && !*source.adapter) /* the daemon would take it for the model */
		return error_set(err, -EINVAL, "the adapter's name is empty");
	moe__source__init(ret);
	ret->model = source.model ? (char *)source.model : ret->model;
	ret->adapter = source.adapter ? (char *)source.adapter : ret->adapter;
	ret->folder = source.folder ? (char *)source.folder : ret->folder;
	return 0;
}

int moe_load(struct moe_client *client, const struct moe_source *source, char **ret, struct moe_error *err)
{
	Moe__Source message;

	int r = read_source(source, &message, as_error(err));
	return r < 0 ? r : order(client, COMMAND(LOAD, load, &message), ret, as_error(err));
}

int moe_unload(struct moe_client *client, const struct moe_source *source, char **ret, struct moe_error *err)
{
	Moe__Source message;

	int r = read_source(source, &message, as_error(err));
	return r < 0 ? r : order(client, COMMAND(UNLOAD, unload, &message), ret, as_error(err));
}

int moe_reload(struct moe_client *client, char **ret, struct moe_error *err)
{
	return order(client, COMMAND(RELOAD, reload, &(Moe__Reload)MOE__RELOAD__INIT), ret, as_error(err));
}

int moe_tune(struct moe_client *client, const char *model, char **ret, struct moe_error *err)
{
	Moe__Tune message = MOE__TUNE__INIT;

	message.model = model ? (char *)model : message.model;
	return order(client, COMMAND(TUNE, tune, &message), ret, as_error(err));
}
