/* Turns an operator's Load, Unload, Reload and Tune commands into jobs for the admin queue. */
#include <inttypes.h>

#include "daemon/net/command.h"
#include "daemon/net/net.h"

static int read_model(struct source_list_entry *subject, const char *name, struct error *err)
{
	if ((size_t)snprintf(subject->model, sizeof subject->model, "%s", name) >= sizeof subject->model)
		return error_set(err, -EINVAL, "a name has 1 to %d bytes", SOURCE_NAME_SIZE - 1);
	return 0;
}

/* An unload has no folder, and a model without a name is named after its folder. */
static int read_subject(struct source_list_entry *subject, const Moe__Source *given, bool unload, struct error *err)
{
	subject->is_adapter = *given->adapter != '\0';
	if (unload && *given->folder)
		return error_set(err, -EINVAL, "an unload takes names, and no folder");
	if (unload && !subject->is_adapter && !*given->model)
		return error_set(err, -EINVAL, "name the model or adapter to unload");

	int r = read_model(subject, given->model, err);
	if (r < 0)
		return r;
	return source_init(&subject->source, subject->is_adapter ? given->adapter : given->model,
			   unload ? "-" : given->folder, err);
}

static int read_command(struct admin_request *request, const Moe__Command *command, struct error *err)
{
	switch (command->body_case) {
	case MOE__COMMAND__BODY_LOAD:
		request->kind = ADMIN_LOAD;
		return read_subject(&request->subject, command->load, false, err);
	case MOE__COMMAND__BODY_UNLOAD:
		request->kind = ADMIN_UNLOAD;
		return read_subject(&request->subject, command->unload, true, err);
	case MOE__COMMAND__BODY_TUNE:
		request->kind = ADMIN_TUNE;
		return read_model(&request->subject, command->tune->model, err);
	default:
		request->kind = ADMIN_RELOAD;
		return 0;
	}
}

static void answer(const struct admin_request *request, const char *summary, const struct error *failure)
{
	struct connection *connection = request->client;
	Moe__Document document = MOE__DOCUMENT__INIT;

	document.json = (char *)summary;
	if (failure)
		connection_refuse(connection, request->id, failure);
	else
		connection_reply(connection, REPLY(request->id, DOCUMENT, document, &document));
	quota_give_back(&connection->quota, QUOTA_ADMIN_JOBS, 1);
	connection_end_command(connection);
}

int admin_command(struct connection *connection, const Moe__Command *command, struct error *err)
{
	struct admin_request request = { .answer = answer, .client = connection, .id = command->id };

	if (!connection->admin)
		return error_set(err, -EPERM, "only the admin socket can change what is served");

	int r = quota_check(&connection->quota, QUOTA_ADMIN_JOBS, 1, err);
	if (r == 0)
		r = read_command(&request, command, err);
	if (r == 0)
		r = admin_queue_add(net_of(connection)->admin_queue, &request, err);
	if (r < 0)
		return r;
	log_debug("client %" PRIu64 " (%s, uid %u) asks for a change", connection->id, connection->name,
		  (unsigned)connection->uid);
	quota_take(&connection->quota, QUOTA_ADMIN_JOBS, 1);
	connection_begin_command(connection);
	return 0;
}
