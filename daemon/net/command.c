#include "daemon/net/command.h"

#include <inttypes.h>
#include <stdalign.h>
#include <stdlib.h>

#include "daemon/net/adapters.h"
#include "daemon/net/closer.h"
#include "daemon/net/net.h"

/* A hostile frame can unpack to 60 times its size, and an honest one to far less than this. */
#define ARENA_SIZE (2 * COMMAND_MAX_SIZE)

struct command_arena {
	size_t used;
	alignas(max_align_t) uint8_t bytes[ARENA_SIZE];
};

static void *command_arena_take(void *context, size_t size)
{
	struct command_arena *arena = context;

	if (size > ARENA_SIZE - arena->used)
		return NULL;
	void *block = arena->bytes + arena->used;
	arena->used += ROUND_UP(size, alignof(max_align_t));
	return block;
}

static void command_arena_keep(void *context, void *block)
{
}

/* To ignore an option from a newer client would be to compute something other than it asked for. */
static int refuse_unknown_fields(const ProtobufCMessage *message, struct error *err)
{
	const ProtobufCMessageDescriptor *type = message->descriptor;
	const char *bytes = (const char *)message;

	if (message->n_unknown_fields)
		return error_set(err, -ENOTSUP,
				 "moed " MOED_VERSION " does not know field %u of %s; the client is newer",
				 message->unknown_fields[0].tag, type->short_name);

	for (unsigned index = 0; index < type->n_fields; index++) {
		const ProtobufCFieldDescriptor *field = &type->fields[index];

		if (field->type != PROTOBUF_C_TYPE_MESSAGE)
			continue;

		const void *quantifier = bytes + field->quantifier_offset;
		const ProtobufCMessage *const *children = (const void *)(bytes + field->offset);
		size_t n = *children != NULL;
		if (field->label == PROTOBUF_C_LABEL_REPEATED) {
			children = (const void *)*children;
			n = children ? *(const size_t *)quantifier : 0;
		} else if ((field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF) && *(const uint32_t *)quantifier != field->id) {
			n = 0;
		}
		for (size_t i = 0; i < n; i++) {
			int r = refuse_unknown_fields(children[i], err);
			if (r < 0)
				return r;
		}
	}
	return 0;
}

static int greet(struct connection *connection, uint64_t id, const Moe__Hello *hello, struct error *err)
{
	const struct net *net = net_of(connection);
	ProtobufCBinaryData uuid = { DEVICE_UUID_SIZE, net->resources->device->uuid };
	Moe__Welcome welcome = MOE__WELCOME__INIT;

	if (connection->state != CONNECTION_GREETING)
		return error_set(err, -EALREADY, "a connection has only one hello");
	if (*hello->name)
		snprintf(connection->name, sizeof connection->name, "%s", hello->name);
	for (char *c = connection->name; *c; c++) /* The name goes to logs, terminals and JSON. */
		if (*c < ' ' || *c > '~')
			*c = '?';
	if (hello->min_version > PROTOCOL_VERSION || hello->max_version < PROTOCOL_VERSION)
		return error_set(err, -EPROTO,
				 "the client speaks protocol versions %u to %u, and moed " MOED_VERSION " speaks %d",
				 hello->min_version, hello->max_version, PROTOCOL_VERSION);

	welcome.features = MOE__FEATURE__FEATURE_REASONS | MOE__FEATURE__FEATURE_IDENTITY |
			   MOE__FEATURE__FEATURE_EXPERTS_INFO | MOE__FEATURE__FEATURE_MAILBOX |
			   MOE__FEATURE__FEATURE_EXPERT_COUNTS;
	if (adapters_check_uploads(net->stats, NULL) == 0)
		welcome.features |= MOE__FEATURE__FEATURE_UPLOADS;
	if (net->lender->cpu)
		welcome.features |= MOE__FEATURE__FEATURE_DIRECT_CPU;
	if (net->lender->gpu)
		welcome.features |= MOE__FEATURE__FEATURE_DIRECT_GPU;
	if (*net->stats->gpu_uuid) {
		welcome.features |= MOE__FEATURE__FEATURE_CUDA_VMM;
		if (!net->config->no_cuda_ipc)
			welcome.features |= MOE__FEATURE__FEATURE_CUDA_IPC;
		welcome.n_gpu_uuids = 1;
		welcome.gpu_uuids = &uuid;
	}
	welcome.features &= hello->features;
	welcome.version = PROTOCOL_VERSION;
	welcome.daemon_version = MOED_VERSION;
	connection->features = welcome.features;
	connection->state = CONNECTION_OPEN;
	log_debug("client %" PRIu64 " is %s, pid %d, uid %u", connection->id, connection->name, (int)connection->pid,
		  (unsigned)connection->uid);
	connection_reply(connection, REPLY(id, WELCOME, welcome, &welcome));
	return 0;
}

#define WIRE_ACTIVATION(name)                                                                                          \
	case ACTIVATION_##name:                                                                                        \
		return MOE__ACTIVATION__ACTIVATION_##name

static Moe__Activation wire_activation(enum activation_kind kind)
{
	switch (kind) {
		EACH_ACTIVATION(WIRE_ACTIVATION);
	}
	return MOE__ACTIVATION__ACTIVATION_UNKNOWN;
}

static void describe_layer(Moe__Layer *out, struct layer *layer, const struct net *net)
{
	moe__layer__init(out);
	out->number = layer->number;
	out->hidden = layer->weights->sizes.hidden;
	out->width = layer->weights->sizes.width;
	out->experts = layer->weights->sizes.experts;
	out->top_k = layer->weights->sizes.top_k;
	out->shared_width = layer->weights->sizes.shared_width;
	out->max_top_k = LAYER_MAX_TOP_K;
	out->chunk_rows = net->config->max_batch_tokens;
	out->weight_bytes = layer->weights->bytes;
	out->fingerprint = layer->fingerprint;
	out->identity = layer->identity;
	out->device = layer->backend->device->name;
	out->format = layer->format;
	out->expert_hidden = layer->weights->sizes.expert_hidden;
	out->vocabulary = layer->weights->sizes.vocabulary;
	out->gpu_uuid = (char *)net->stats->gpu_uuid;
	out->experts_digest = layer->experts_digest;
	out->activation = wire_activation(layer->activation.kind);
	out->activation_alpha = layer->activation.alpha;
	out->activation_beta = layer->activation.beta;
	out->activation_limit = layer->activation.limit;
	out->weighs_inputs = layer->weighs_inputs;
	out->identity_experts = layer->weights->sizes.identity_experts;
}

static int open_model(struct connection *connection, uint64_t id, const char *name, struct error *err)
{
	Moe__Model out = MOE__MODEL__INIT;
	struct model *model;

	int r = catalog_find_name(net_of(connection)->stats->catalog, name, &model, err);
	if (r < 0)
		return r;

	Moe__Layer *layers = calloc(model->n_layers, sizeof *layers);
	out.layers = calloc(model->n_layers, sizeof(Moe__Layer *));
	if (layers && out.layers) {
		out.handle = model->entry.handle;
		out.name = model->entry.source.name;
		out.family = (char *)model_config_family(model->config);
		out.n_layers = model->n_layers;
		for (size_t i = 0; i < model->n_layers; i++)
			describe_layer(out.layers[i] = &layers[i], &model->layers[i], net_of(connection));
		connection_reply(connection, REPLY(id, MODEL, model, &out));
	} else {
		r = error_no_memory(err);
	}
	free(out.layers);
	free(layers);
	return r;
}

/* Direct calls count once the client's log has been read. */
static int count_experts(struct connection *connection, uint64_t id, const Moe__CountExperts *asked, struct error *err)
{
	struct expert_counts *counts = &connection->requester.expert_counts;
	Moe__ExpertCounts out = MOE__EXPERT_COUNTS__INIT;
	struct model *model;

	int r = catalog_find_handle(net_of(connection)->stats->catalog, asked->model, &model, err);
	if (r < 0)
		return r;
	if (connection->borrower)
		borrower_wake(connection->borrower);
	out.counts = expert_counts_of(counts, model, &out.n_counts);
	if (counts->has_gaps)
		r = error_set(err, -ENOMEM, "the daemon was out of memory for the counts; reset them to start again");
	else
		connection_reply(connection, REPLY(id, EXPERT_COUNTS, expert_counts, &out));
	if (asked->reset)
		expert_counts_reset(counts, model);
	return r;
}

static int cancel(struct connection *connection, uint64_t id, uint64_t command)
{
	static const struct error cancelled = { -ECANCELED, "cancelled by the client" };

	if (command) { /* no command has the id 0, which would select them all */
		requests_cancel(&connection->requester, command, &cancelled);
		recipients_cancel(connection, command, &cancelled);
		admin_queue_cancel(net_of(connection)->admin_queue, connection, command, &cancelled);
	}
	connection_reply(connection, DONE(id));
	return 0;
}

/* If a handler takes over the descriptor, it sets *fd to -1. */
static int execute(struct connection *connection, const Moe__Command *command, int *fd, struct error *err)
{
	/* A hello may hold what this daemon does not know: that is how a newer client finds out. */
	if (command->body_case == MOE__COMMAND__BODY_HELLO)
		return greet(connection, command->id, command->hello, err);

	int r = refuse_unknown_fields(&command->base, err);
	if (r < 0)
		return r;

	/* A client may still make the stop quicker, and learn when its memory is free. */
	const struct error *stop = connection->set->stop;
	if (stop && command->body_case != MOE__COMMAND__BODY_CANCEL &&
	    command->body_case != MOE__COMMAND__BODY_RELEASE && command->body_case != MOE__COMMAND__BODY_CLOSE_MAILBOX)
		return error_set(err, stop->code, "%s", stop->message);

	switch (command->body_case) {
	case MOE__COMMAND__BODY_SUBMIT:
		return submit_command(connection, command->id, command->submit, err);
	case MOE__COMMAND__BODY_OPEN_MODEL:
		return open_model(connection, command->id, command->open_model->name, err);
	case MOE__COMMAND__BODY_ADD_BUFFER:
		return opening_add_buffer(connection, command->id, command->add_buffer, fd, err);
	case MOE__COMMAND__BODY_ADD_EVENT:
		return opening_add_event(connection, command->id, command->add_event, err);
	case MOE__COMMAND__BODY_RELEASE:
		return opening_release(connection, command->id, command->release->resource, err);
	case MOE__COMMAND__BODY_QUERY:
		return topic_query(connection, command->id, command->query->topic, err);
	case MOE__COMMAND__BODY_SUBSCRIBE:
		return topic_subscribe(connection, command->id, command->subscribe, err);
	case MOE__COMMAND__BODY_OPEN_ADAPTER:
		return adapters_open(connection, command->id, command->open_adapter, err);
	case MOE__COMMAND__BODY_UPLOAD_ADAPTER:
		return adapters_upload(connection, command->id, command->upload_adapter, fd, err);
	case MOE__COMMAND__BODY_CLOSE_ADAPTER:
		return adapters_close(connection, command->id, command->close_adapter, err);
	case MOE__COMMAND__BODY_COUNT_EXPERTS:
		return count_experts(connection, command->id, command->count_experts, err);
	case MOE__COMMAND__BODY_CANCEL:
		return cancel(connection, command->id, command->cancel->command);
	case MOE__COMMAND__BODY_LOAD:
	case MOE__COMMAND__BODY_UNLOAD:
	case MOE__COMMAND__BODY_RELOAD:
	case MOE__COMMAND__BODY_TUNE:
		return admin_command(connection, command, err);
	case MOE__COMMAND__BODY_OPEN_LOG:
	case MOE__COMMAND__BODY_BORROW:
	case MOE__COMMAND__BODY_GIVE_BACK:
	case MOE__COMMAND__BODY_READ_LOG:
		return lend_command(connection, command, err);
	case MOE__COMMAND__BODY_OPEN_MAILBOX:
	case MOE__COMMAND__BODY_OPEN_BELL:
	case MOE__COMMAND__BODY_PREPARE:
	case MOE__COMMAND__BODY_CLOSE_MAILBOX:
		return mailbox_command(connection, command, err);
	default:
		return error_set(err, -EINVAL, "the command is empty");
	}
}

int command_handle(struct connection *connection, const struct frame *frame, struct error *err)
{
	struct command_arena arena;
	ProtobufCAllocator allocator = { command_arena_take, command_arena_keep, &arena };
	int fd = frame->fd, r = 0;

	arena.used = 0;
	const Moe__Command *command = moe__command__unpack(&allocator, frame->size, frame->data);
	if (!command)
		r = error_set(err, -EBADMSG, "a frame of %zu bytes is not a valid command", frame->size);
	else if (command->id == 0)
		r = error_set(err, -EBADMSG, "a command has no id");
	else if (connection->state == CONNECTION_GREETING && command->body_case != MOE__COMMAND__BODY_HELLO)
		r = error_set(err, -EPROTO, "the first command must be a hello");
	else if (execute(connection, command, &fd, err) < 0)
		connection_refuse(connection, command->id, err);

	if (fd >= 0)
		close_later(fd);
	return r;
}
