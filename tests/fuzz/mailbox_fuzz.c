/* The input is what one client does to the memory that it shares with the daemon.
 *
 * After a first byte that is odd come the position and the length of a stretch of a call log, and then its bytes. After
 * an even one come actions of four bytes each, on a mailbox with prepared calls. A call that is posted must end, the
 * mailbox of another client must still give the right bits, and nothing may remain of either client afterwards. */
#include <math.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "proto/call_log.h"
#include "proto/mailbox.h"
#include "tests/fuzz/served.h"

#define Y_OFFSET (BUFFER_BYTES / 2)

/* ---- The call log ---- */

static void read_log(const uint8_t *data, size_t size)
{
	static struct call_log log;
	static struct call_entry entry;
	uint64_t start, length;
	struct error err;

	if (size < 2 * sizeof start)
		return;
	memcpy(&start, data, sizeof start);
	memcpy(&length, data + sizeof start, sizeof length);
	memset(log.records, 0, sizeof log.records);
	for (size_t i = 0; i < size - 2 * sizeof start; i++)
		log.records[(start + i) % CALL_LOG_BYTES] = (char)data[2 * sizeof start + i];

	for (uint64_t position = start, taken = 0; taken < length; taken = position - start) {
		if (refused(call_log_take(&log, &position, start + length, &entry, &err), &err))
			return;
		require(position - start > taken && position - start <= length);
		require((uint64_t)entry.segment.rows * entry.segment.top_k <= CALL_LOG_MAX_SLOTS);
		for (size_t i = 0; i < (size_t)entry.segment.rows * entry.segment.top_k; i++)
			require(entry.ids[i] == EXPERT_NONE || (uint32_t)entry.ids[i] < entry.record.experts);
		require(entry.segment.health.rows == 0 || isfinite(entry.segment.health.squared_logsumexp));
	}
}

/* ---- The mailbox ---- */

enum action {
	WRITE_BYTE, /* anywhere in the page */
	POST,	    /* and do not wait */
	CALL,	    /* post, ring and wait */
	RING,
	RUN_LOOP,
	PASS_DESCRIPTOR,
	HANG_UP,
	RELEASE_BUFFER,
	CANCEL,
	CLOSE,
	N_ACTIONS
};

struct caller {
	struct client client;
	uint64_t mailbox;
	struct mailbox_page *page;
	int bell, memfd;
};

/* The calls have 1 row, several batches of rows, no rows, and the input as expert ids. */
static void prepare_calls(struct caller *caller)
{
	static const uint32_t rows[] = { 1, 20, 0, 2 };
	Moe__Tensor x = MOE__TENSOR__INIT, y, ids;
	Moe__Prepare prepare = MOE__PREPARE__INIT;
	Moe__Submit submit = MOE__SUBMIT__INIT;

	x.buffer = 1;
	x.dtype = MOE__DTYPE__DTYPE_BF16;
	y = ids = x;
	y.offset = Y_OFFSET;
	ids.dtype = MOE__DTYPE__DTYPE_I32;
	submit.model = 1;
	submit.x = &x;
	submit.y = &y;
	prepare.mailbox = caller->mailbox;
	prepare.call = &submit;
	for (size_t i = 0; i < ARRAY_SIZE(rows); i++) {
		submit.rows = rows[i];
		submit.ids = i == ARRAY_SIZE(rows) - 1 ? &ids : NULL;
		submit.op = submit.ids ? MOE__OP__OP_EXPERTS : MOE__OP__OP_LAYER;
		client_call(&caller->client, COMMAND(PREPARE, prepare, &prepare), -1);
	}
}

static void open_caller(struct caller *caller, const uint8_t *data, size_t size)
{
	struct client *client = &caller->client;
	Moe__OpenBell bell = MOE__OPEN_BELL__INIT;

	client_connect(client);
	caller->memfd = client_greet(client, data, MIN(size, Y_OFFSET));
	client_call(client, COMMAND(OPEN_MAILBOX, open_mailbox, &(Moe__OpenMailbox)MOE__OPEN_MAILBOX__INIT), -1);
	caller->mailbox = bell.mailbox = client->commands;
	caller->page = mmap(NULL, MAILBOX_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, client->last_fd, 0);
	client_call(client, COMMAND(OPEN_BELL, open_bell, &bell), -1);
	caller->bell = dup(client->last_fd);
	prepare_calls(caller);
	require(caller->page != MAP_FAILED && client->errors == 0);
}

static void close_caller(struct caller *caller)
{
	client_close(&caller->client);
	munmap(caller->page, MAILBOX_BYTES);
	close(caller->bell);
	close(caller->memfd);
}

/* Returns false if the daemon has hung up. */
static bool ring(const struct caller *caller)
{
	return send(caller->bell, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL) == 1 || errno == EAGAIN;
}

/* The client may have overwritten `asleep` and `dead`, so this rings anyway, and takes the bell's word for the end. */
static int call_and_wait(struct caller *caller, uint32_t id)
{
	struct error err;

	mailbox_page_post(caller->page, id);
	while (!caller->page->done && ring(caller))
		uv_run(&server.loop, UV_RUN_NOWAIT);
	return refused(mailbox_page_take_failure(caller->page, &err), &err) ? err.code : 0;
}

static void act(struct caller *caller, const uint8_t bytes[4])
{
	Moe__CloseMailbox closing = MOE__CLOSE_MAILBOX__INIT;
	Moe__Release release = MOE__RELEASE__INIT;
	Moe__Cancel cancel = MOE__CANCEL__INIT;

	closing.mailbox = cancel.command = caller->mailbox;
	release.resource = 1;
	switch (bytes[0] % N_ACTIONS) {
	case WRITE_BYTE:
		((volatile uint8_t *)caller->page)[(bytes[1] + 256 * bytes[2]) % MAILBOX_BYTES] = bytes[3];
		break;
	case POST:
		mailbox_page_post(caller->page, bytes[1]);
		break;
	case CALL:
		call_and_wait(caller, 1 + bytes[1] % 5);
		break;
	case RING:
		ring(caller);
		break;
	case RUN_LOOP:
		uv_run(&server.loop, UV_RUN_NOWAIT);
		break;
	case PASS_DESCRIPTOR:
		send_with_fd(caller->bell, bytes, 4, "", 0, caller->memfd);
		break;
	case HANG_UP:
		shutdown(caller->bell, bytes[1] % 2 ? SHUT_WR : SHUT_RDWR);
		break;
	case RELEASE_BUFFER:
		client_call(&caller->client, COMMAND(RELEASE, release, &release), -1);
		break;
	case CANCEL:
		client_call(&caller->client, COMMAND(CANCEL, cancel, &cancel), -1);
		break;
	default:
		client_call(&caller->client, COMMAND(CLOSE_MAILBOX, close_mailbox, &closing), -1);
	}
}

/* The first run of all gives the bits that every later one must give. */
static void check_healthy_call(struct caller *caller)
{
	static uint8_t expected[64];
	static bool is_known;
	uint8_t y[sizeof expected];

	require(call_and_wait(caller, 1) == 0 && !caller->page->dead);
	require(pread(caller->memfd, y, sizeof y, Y_OFFSET) == sizeof y);
	if (!is_known)
		memcpy(expected, y, sizeof y);
	is_known = true;
	require(memcmp(y, expected, sizeof y) == 0);
}

static void use_mailbox(const uint8_t *data, size_t size)
{
	static const uint8_t input[] = "?<?=?>??";
	struct caller healthy, wild;

	open_caller(&healthy, input, sizeof input - 1);
	open_caller(&wild, data, size);
	for (size_t at = 0; at + 4 <= MIN(size, 256); at += 4)
		act(&wild, data + at);
	check_healthy_call(&healthy);
	close_caller(&wild);
	close_caller(&healthy);
	require_nothing_left();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	if (size)
		(data[0] % 2 ? read_log : use_mailbox)(data + 1, size - 1);
	return 0;
}
