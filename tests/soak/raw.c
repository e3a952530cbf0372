/* The clients without libmoe, which would hide a second reply and refuse to misbehave. */
#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "client/lib/mailbox_watch.h"
#include "common/util.h"
#include "proto/channel.h"
#include "proto/messages.h"
#include "tests/soak/soak.h"

#define BURST 8
#define BYTES (N_ROWS * ROW_BYTES)

struct raw {
	struct channel channel;
	uint64_t last_id;
	Moe__Reply *reply;
	int reply_fd; /* This came with the reply, and whoever asked for it closes it. */
	unsigned version;

	/* A request for the first row, in place. */
	Moe__Submit submit;
	Moe__Tensor tensor;
	int memfd;
	float (*rows)[HIDDEN];
};

static uint64_t say(struct raw *raw, Moe__Command *command, int fd)
{
	command->id = ++raw->last_id;
	channel_send(&raw->channel, &command->base, fd, NULL); /* a failure shows when a reply is awaited */
	return command->id;
}

/* Returns the next final reply. */
static const Moe__Reply *hear(struct raw *raw)
{
	struct frame frame;
	struct error err;

	do {
		while (channel_next(&raw->channel, &frame, NULL) != 1) {
			if (poll(&(struct pollfd){ raw->channel.socket, POLLIN }, 1, PATIENCE_MS) == 0)
				fail("a reply never came");
			must(channel_receive(&raw->channel, &err));
		}
		if (raw->reply)
			moe__reply__free_unpacked(raw->reply, NULL);
		raw->reply = moe__reply__unpack(NULL, frame.size, frame.data);
		raw->reply_fd = frame.fd;
	} while (raw->reply->body_case == MOE__REPLY__BODY_PROGRESS);
	return raw->reply;
}

static const Moe__Reply *ask(struct raw *raw, Moe__Command *command, int fd)
{
	uint64_t id = say(raw, command, fd);

	if (hear(raw)->id != id)
		fail("command %lu was answered twice", (unsigned long)raw->reply->id);
	return raw->reply;
}

/* Returns false if the model is not loaded just now. */
static bool raw_open(struct raw *raw)
{
	Moe__Hello hello = MOE__HELLO__INIT;
	Moe__OpenModel open = MOE__OPEN_MODEL__INIT;
	struct sockaddr_un address;
	struct error err;

	*raw = (struct raw){ .submit = MOE__SUBMIT__INIT, .tensor = MOE__TENSOR__INIT };
	channel_init(&raw->channel, socket(AF_UNIX, SOCK_STREAM, 0), REPLY_MAX_SIZE);
	must(socket_address(soak->daemon.socket, &address, &err));
	raw->memfd = memfd_create("soak", MFD_ALLOW_SEALING);
	if (connect(raw->channel.socket, (struct sockaddr *)&address, sizeof address) < 0 ||
	    ftruncate(raw->memfd, BYTES) < 0 || fcntl(raw->memfd, F_ADD_SEALS, F_SEAL_SHRINK) < 0 ||
	    (raw->rows = mmap(NULL, BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, raw->memfd, 0)) == MAP_FAILED)
		fail("cannot set a client up: %s", strerror(errno));
	memcpy(raw->rows, soak->inputs, BYTES);

	hello.max_version = PROTOCOL_VERSION;
	open.name = MODEL;
	ask(raw, COMMAND(HELLO, hello, &hello), -1);
	if (ask(raw, ADD_BUFFER(CLIENT_MEMFD, client_memfd, &(Moe__ClientMemfd)MOE__CLIENT_MEMFD__INIT), raw->memfd)
		    ->body_case != MOE__REPLY__BODY_RESOURCE)
		fail("a buffer was refused: %s", raw->reply->error->message);
	raw->tensor.buffer = raw->reply->resource->id;
	raw->tensor.dtype = MOE__DTYPE__DTYPE_F32;
	raw->submit.op = MOE__OP__OP_LAYER;
	raw->submit.rows = 1;
	raw->submit.x = raw->submit.y = &raw->tensor;
	if (ask(raw, COMMAND(OPEN_MODEL, open_model, &open), -1)->body_case != MOE__REPLY__BODY_MODEL)
		return false;
	raw->submit.model = raw->reply->model->handle;
	raw->version = version_of(soak->model_fingerprints, raw->reply->model->layers[0]->fingerprint);
	return true;
}

static void raw_close(struct raw *raw)
{
	moe__reply__free_unpacked(raw->reply, NULL);
	channel_close(&raw->channel);
	munmap(raw->rows, BYTES);
	close(raw->memfd);
}

/* The rows are in place, so a request that ran twice would have the wrong bits too. */
static void check_burst(struct raw *raw)
{
	const uint64_t first_id = raw->last_id + 1;
	bool answered[BURST] = { false };

	memcpy(raw->rows, soak->inputs, BYTES);
	for (unsigned row = 0; row < BURST; row++) {
		raw->tensor.offset = row * ROW_BYTES;
		raw->submit.layer = row % N_LAYERS;
		say(raw, COMMAND(SUBMIT, submit, &raw->submit), -1);
	}
	for (unsigned i = 0; i < BURST; i++) {
		const Moe__Reply *reply = hear(raw);
		uint64_t row = reply->id - first_id;

		if (row >= BURST || answered[row])
			fail("command %lu was answered twice", (unsigned long)reply->id);
		answered[row] = true;
		if (reply->body_case == MOE__REPLY__BODY_ERROR && reply->error->code != ESTALE)
			fail("a healthy request failed: %s", reply->error->message);
		else if (reply->body_case == MOE__REPLY__BODY_ERROR)
			soak->stale++;
		else if (!same_bits(raw->rows[row], soak->outputs[raw->version][N_VERSIONS][row % N_LAYERS][row], 1))
			fail("a row has the wrong bits");
		else
			soak->checked++;
	}
}

void count_replies(void)
{
	Moe__Release release = MOE__RELEASE__INIT;
	struct raw raw;

	for (unsigned n = raw_open(&raw) ? 1 + below(4) : 0; n > 0; n--)
		check_burst(&raw);
	release.resource = raw.tensor.buffer;
	ask(&raw, COMMAND(RELEASE, release, &release), -1);
	raw_close(&raw);
	usleep(below(50000));
}

/* ---- Mailboxes, with this thread for the stream ---- */

/* The call with the id N takes row N - 1 to the same row of the buffer's second half. Returns false if the model has
 * been replaced meanwhile. */
static bool prepare_rows(struct raw *raw, uint64_t mailbox)
{
	Moe__Prepare prepare = MOE__PREPARE__INIT;
	Moe__Submit submit = raw->submit;
	Moe__Tensor x = raw->tensor, y = raw->tensor;

	submit.x = &x;
	submit.y = &y;
	prepare.mailbox = mailbox;
	prepare.call = &submit;
	for (unsigned row = 0; row < BURST; row++) {
		x.offset = row * ROW_BYTES;
		y.offset = x.offset + BYTES / 2;
		submit.layer = row % N_LAYERS;
		if (ask(raw, COMMAND(PREPARE, prepare, &prepare), -1)->body_case == MOE__REPLY__BODY_PREPARED)
			continue;
		if (raw->reply->error->code != ESTALE)
			fail("a healthy call was not prepared: %s", raw->reply->error->message);
		return false;
	}
	return true;
}

static int ask_for_descriptor(struct raw *raw, Moe__Command *command)
{
	if (ask(raw, command, -1)->body_case != MOE__REPLY__BODY_DONE)
		fail("a mailbox was refused: %s", raw->reply->error->message);
	return raw->reply_fd;
}

/* Returns the mailbox's id. */
static uint64_t open_mailbox(struct raw *raw, struct mailbox_watch *ret)
{
	Moe__OpenBell bell = MOE__OPEN_BELL__INIT;

	int fd = ask_for_descriptor(raw,
				    COMMAND(OPEN_MAILBOX, open_mailbox, &(Moe__OpenMailbox)MOE__OPEN_MAILBOX__INIT));
	void *page = mmap(NULL, MAILBOX_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	if (page == MAP_FAILED)
		fail("cannot map a mailbox: %s", strerror(errno));
	close(fd);
	bell.mailbox = raw->last_id;
	*ret = (struct mailbox_watch){ page, ask_for_descriptor(raw, COMMAND(OPEN_BELL, open_bell, &bell)),
				       PATIENCE_MS };
	return bell.mailbox;
}

static void close_mailbox(const struct mailbox_watch *watch)
{
	munmap(watch->page, MAILBOX_BYTES);
	close(watch->bell);
}

/* Returns false if the model has been replaced. */
static bool check_posted_call(struct raw *raw, struct mailbox_watch *watch, unsigned row)
{
	float *y = raw->rows[N_ROWS / 2 + row];
	struct error err;

	memset(y, 0xff, ROW_BYTES);
	if (below(2))
		mailbox_watch_wake(watch);
	mailbox_page_post(watch->page, row + 1);
	while (!mailbox_page_passes(watch->page))
		usleep(200);
	must(mailbox_watch_check(watch, &err));

	int r = mailbox_page_take_failure(watch->page, &err);
	if (r == -ESTALE) {
		soak->stale++;
		return false;
	}
	must(r);
	if (!same_bits(y, soak->outputs[raw->version][N_VERSIONS][row % N_LAYERS][row], 1))
		fail("a posted call has the wrong bits");
	soak->checked++;
	soak->posted++;
	return true;
}

void post_calls(void)
{
	struct mailbox_watch watch;
	struct error err;
	struct raw raw;

	const bool is_loaded = raw_open(&raw);
	const uint64_t mailbox = open_mailbox(&raw, &watch);
	must(mailbox_watch_start(&watch, &err));
	if (is_loaded && prepare_rows(&raw, mailbox))
		for (unsigned n = below(4 * BURST); n > 0 && check_posted_call(&raw, &watch, below(BURST)); n--)
			usleep(below(4) ? 0 : below(10000));
	mailbox_watch_stop(&watch);
	close_mailbox(&watch);
	raw_close(&raw);
	usleep(below(50000));
}

/* ---- Misdeeds ---- */

/* It posts without waiting, and overwrites the daemon's own fields. */
static void scribble_in_a_mailbox(struct raw *raw)
{
	struct mailbox_watch watch;

	if (!raw->submit.model)
		return;
	prepare_rows(raw, open_mailbox(raw, &watch));
	for (unsigned n = below(200); n > 0; n--) {
		((volatile uint8_t *)watch.page)[below(sizeof *watch.page)] = (uint8_t)below(256);
		watch.page->request = 1 + below(BURST);
		send(watch.bell, raw->rows, 1 + below(BYTES), MSG_DONTWAIT | MSG_NOSIGNAL);
		usleep(below(2) * below(1000));
	}
	close_mailbox(&watch);
}

static void send_noise(struct raw *raw)
{
	uint32_t words[64] = { below(2) ? below(sizeof words) : (uint32_t)mrand48(), below(3) };

	for (size_t i = 2; i < ARRAY_SIZE(words); i++)
		words[i] = (uint32_t)mrand48();
	send(raw->channel.socket, words, 1 + below(sizeof words), MSG_NOSIGNAL);
}

static void flood_without_reading(struct raw *raw)
{
	Moe__Query query = MOE__QUERY__INIT;
	Moe__Subscribe subscribe = MOE__SUBSCRIBE__INIT;
	bool requests = below(2);

	query.topic = subscribe.topic = MOE__TOPIC__TOPIC_STATS;
	subscribe.interval_ms = 10;
	say(raw, COMMAND(SUBSCRIBE, subscribe, &subscribe), -1);
	for (unsigned n = below(soak->on_gpu ? 50 : 2000); n > 0; n--)
		say(raw, requests ? COMMAND(SUBMIT, submit, &raw->submit) : COMMAND(QUERY, query, &query), -1);
}

static void meddle_in_flight(struct raw *raw)
{
	Moe__Release release = MOE__RELEASE__INIT;
	Moe__Cancel cancel = MOE__CANCEL__INIT;

	raw->submit.op = below(2) ? MOE__OP__OP_EXPERTS : MOE__OP__OP_LAYER;
	raw->submit.rows = below(N_ROWS + 2);
	raw->submit.deadline_us = below(2) * below(1000);

	Moe__Tensor ids = raw->tensor;
	ids.dtype = MOE__DTYPE__DTYPE_I32;
	raw->submit.ids = &ids;
	cancel.command = say(raw, COMMAND(SUBMIT, submit, &raw->submit), -1);
	raw->submit.ids = NULL;
	release.resource = raw->tensor.buffer;
	say(raw, below(2) ? COMMAND(RELEASE, release, &release) : COMMAND(CANCEL, cancel, &cancel), -1);
	for (int i = 0; i < 50; i++)
		memset(raw->rows, below(2) ? 0 : (int)below(256), BYTES);
	fallocate(raw->memfd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, BYTES);
}

static void hoard_buffers(struct raw *raw)
{
	Moe__NewMemfd memfd = MOE__NEW_MEMFD__INIT;

	for (unsigned n = below(40); n > 0; n--) {
		memfd.size = UINT64_C(1) << (below(10) ? below(20) : 50);
		say(raw, ADD_BUFFER(NEW_MEMFD, new_memfd, &memfd), below(2) ? raw->memfd : STDERR_FILENO);
	}
}

static void leave_descriptors_unread(struct raw *raw)
{
	Moe__NewMemfd memfd = MOE__NEW_MEMFD__INIT;

	memfd.size = 4096;
	for (unsigned n = 0; n < 270; n++)
		say(raw, ADD_BUFFER(NEW_MEMFD, new_memfd, &memfd), -1);
}

/* These replies are the shortest, and take the most memory for their length. */
static void cancel_without_reading(struct raw *raw)
{
	Moe__Cancel cancel = MOE__CANCEL__INIT;

	for (unsigned n = below(5000); n > 0; n--)
		say(raw, COMMAND(CANCEL, cancel, &cancel), -1);
}

static void pile_up_deadlines(struct raw *raw)
{
	raw->submit.rows = N_ROWS;
	for (unsigned n = below(soak->on_gpu ? 50 : 1000); n > 0; n--) {
		raw->submit.deadline_us = 1 + below(5000);
		say(raw, COMMAND(SUBMIT, submit, &raw->submit), -1);
	}
}

static void poll_statistics(struct raw *raw)
{
	Moe__Query query = MOE__QUERY__INIT;

	for (unsigned n = below(30); n > 0; n--) {
		query.topic = MOE__TOPIC__TOPIC_STATS + below(3);
		if (ask(raw, COMMAND(QUERY, query, &query), -1)->body_case != MOE__REPLY__BODY_DOCUMENT)
			fail("a query was refused: %s", raw->reply->error->message);
	}
}

static void hoard_subscriptions(struct raw *raw)
{
	Moe__Subscribe subscribe = MOE__SUBSCRIBE__INIT;

	subscribe.interval_ms = 10;
	for (unsigned n = 0; n < 10; n++) {
		subscribe.topic = MOE__TOPIC__TOPIC_STATS + below(3);
		say(raw, COMMAND(SUBSCRIBE, subscribe, &subscribe), -1);
	}
}

static void reconnect_for_each_burst(struct raw *raw)
{
	for (unsigned n = below(soak->on_gpu ? 3 : 20); n > 0; n--) {
		raw_close(raw);
		if (raw_open(raw))
			check_burst(raw);
	}
}

/* Some requests are cut short, and no answer is read. Each connection ends with a reset: libmicrohttpd notices a plain
 * close after half a request only at its timeout. */
static void crowd_the_metrics_port(struct raw *raw)
{
	int scrapers[40];

	for (size_t i = 0; i < ARRAY_SIZE(scrapers); i++) {
		scrapers[i] = connect_to_metrics(SOCK_NONBLOCK);
		setsockopt(scrapers[i], SOL_SOCKET, SO_LINGER, &(struct linger){ 1, 0 }, sizeof(struct linger));
		send(scrapers[i], SCRAPE, below(2) ? strlen(SCRAPE) : 5, MSG_NOSIGNAL);
	}
	usleep(below(400000));
	for (size_t i = 0; i < ARRAY_SIZE(scrapers); i++)
		close(scrapers[i]);
}

static void play_the_operator(struct raw *raw)
{
	Moe__Source source = MOE__SOURCE__INIT;

	source.model = MODEL;
	if (ask(raw, COMMAND(UNLOAD, unload, &source), -1)->body_case != MOE__REPLY__BODY_ERROR)
		fail("a client unloaded the model");
}

void misbehave(void)
{
	static void (*const misdeeds[])(struct raw *) = {
		send_noise,	   scribble_in_a_mailbox,    flood_without_reading,    meddle_in_flight,
		hoard_buffers,	   leave_descriptors_unread, cancel_without_reading,   pile_up_deadlines,
		poll_statistics,   hoard_subscriptions,	     reconnect_for_each_burst, crowd_the_metrics_port,
		play_the_operator,
	};
	struct raw raw;

	raw_open(&raw);
	misdeeds[below(ARRAY_SIZE(misdeeds))](&raw);
	soak->misdeeds++;
	usleep(below(2) * below(400000));
	raw_close(&raw);
	usleep(below(50000));
}
