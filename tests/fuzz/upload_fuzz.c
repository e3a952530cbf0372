/* The input is an adapter that a client uploads to a real server in this process. It must be refused with a message, or
 * else run, be replaced, and stay hidden from another client. Nothing may remain of it afterwards.
 *
 * After a byte of flags come the config, a NUL, the header of the safetensors file, a NUL, and the tensors' bytes. */
#include <unistd.h>

#include "daemon/buffers/memfd.h"
#include "tests/fuzz/served.h"

enum {
	WITHOUT_LENGTH = 1, /* The header's first bytes are taken for its length. */
	THEN_LEAVE = 2,	    /* The client does not wait for the answer. */
};

#define MODEL 1

/* Returns the bytes up to the next NUL or the end, and moves *rest past them and the NUL. */
static struct blob take_part(struct blob *rest)
{
	const struct blob part = { rest->data, strnlen(rest->data, rest->size) };
	const size_t taken = MIN(part.size + 1, rest->size);

	*rest = (struct blob){ (const char *)rest->data + taken, rest->size - taken };
	return part;
}

static int make_memfd(struct blob rest, bool with_length, uint64_t *ret_config_size)
{
	const struct blob config = take_part(&rest), header = take_part(&rest);
	const uint64_t length = header.size;
	const struct blob parts[] = { config, { &length, with_length ? sizeof length : 0 }, header, rest };
	const int fd = memfd_make(config.size + parts[1].size + header.size + rest.size, NULL);

	for (size_t i = 0; i < ARRAY_SIZE(parts); i++)
		require(write(fd, parts[i].data, parts[i].size) == (ssize_t)parts[i].size);
	*ret_config_size = config.size;
	return fd;
}

/* Runs every expert of both layers on zeros, and returns how many of the two calls failed. */
static uint64_t run_experts(struct client *client, int ids_fd, uint64_t adapter)
{
	static const int32_t every_id[] = { 0, 1, 2, 3, 4, 5, 6, 7 };
	Moe__Tensor x = MOE__TENSOR__INIT, ids = MOE__TENSOR__INIT;
	Moe__AdapterRange range = MOE__ADAPTER_RANGE__INIT;
	Moe__Submit submit = MOE__SUBMIT__INIT;
	const uint64_t errors = client->errors;

	require(pwrite(ids_fd, every_id, sizeof every_id, 0) == sizeof every_id);
	ids.buffer = 1;
	ids.dtype = MOE__DTYPE__DTYPE_I32;
	x.buffer = 2;
	x.dtype = MOE__DTYPE__DTYPE_F32;
	range.adapter = adapter;
	submit.model = MODEL;
	submit.op = MOE__OP__OP_EXPERTS;
	submit.rows = range.rows = ARRAY_SIZE(every_id) / 2;
	submit.x = submit.y = &x;
	submit.ids = &ids;
	submit.adapters = &(Moe__AdapterRange *){ &range };
	submit.n_adapters = 1;
	for (submit.layer = 0; submit.layer < 2; submit.layer++)
		client_call(client, COMMAND(SUBMIT, submit, &submit), -1);
	return client->errors - errors;
}

static void check_hidden(uint64_t adapter)
{
	struct client stranger;

	client_connect(&stranger);

	const int ids_fd = client_greet(&stranger, (const uint8_t *)"", 0);
	require(run_experts(&stranger, ids_fd, adapter) == 2);
	close(ids_fd);
	client_close(&stranger);
}

static void check_accepted(struct client *client, int ids_fd, Moe__UploadAdapter *upload, int fd)
{
	const struct adapters *uploads = &TAILQ_FIRST(&server.admin_queue.catalog.models)->uploads;
	const uint64_t bytes = TAILQ_FIRST(uploads)->entry.bytes;

	upload->replaces = TAILQ_FIRST(uploads)->entry.handle;
	require(server.net.quotas[QUOTA_UPLOADED_BYTES].held == bytes);
	require(run_experts(client, ids_fd, upload->replaces) == 0);
	check_hidden(upload->replaces);

	client_call(client, COMMAND(UPLOAD_ADAPTER, upload_adapter, upload), fd);
	require(client->errors == 0 && server.net.quotas[QUOTA_UPLOADED_BYTES].held == bytes);
	require(TAILQ_FIRST(uploads)->entry.handle == upload->replaces && !TAILQ_NEXT(TAILQ_FIRST(uploads), link));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	Moe__UploadAdapter upload = MOE__UPLOAD_ADAPTER__INIT;
	Moe__Command *command = COMMAND(UPLOAD_ADAPTER, upload_adapter, &upload);
	struct client client;

	if (size == 0)
		return 0;
	client_connect(&client);

	const int ids_fd = client_greet(&client, data, 0);
	const int fd =
		make_memfd((struct blob){ data + 1, size - 1 }, !(data[0] & WITHOUT_LENGTH), &upload.config_size);
	upload.model = MODEL;
	upload.name = "fuzz";
	if (data[0] & THEN_LEAVE) {
		command->id = ++client.commands;
		require(channel_send(&client.channel, &command->base, fd, NULL) == 0);
		for (int turns = data[0] >> 6; turns > 0; turns--)
			client_take_replies(&client);
	} else {
		client_call(&client, command, fd);
		require(!client.dropped);
		if (client.errors == 0)
			check_accepted(&client, ids_fd, &upload, fd);
	}
	close(fd);
	close(ids_fd);
	client_close(&client);
	require_nothing_left();
	return 0;
}
