#include "daemon/ranks/link.h"

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/thread.h"
#include "common/util.h"

#define BEAT_NS (100 * NS_PER_MS)
#define HURRIED_POLL_NS (500 * NS_PER_US)

/* MPI's own waits spin without end. A link's waits spin for a limited time, and then sleep for a small share of the
 * time waited so far, so that sleeping adds little latency. */
#define SPIN_NS NS_PER_MS
#define EAGER_SPIN_NS (50 * NS_PER_MS)
#define SLEEP_SHARE 32
#define MAX_SLEEP_NS (4 * NS_PER_MS)

enum heartbeat {
	HEARTBEAT_ALIVE,
	HEARTBEAT_LEAVING,
};

struct partner {
	struct transfer in, out;
	uint8_t heard, said; /* The enum heartbeat that was last received, and last sent. */
	bool has_left;
	/* Beats since the partner was last heard. They are counted instead of time, so that a job which was suspended
	 * as a whole carries on. */
	uint32_t silent_beats;
};

/* The lock guards the transport too. */
struct link {
	struct transport *transport;
	uint32_t timeout_ms;
	int alarm;
	pthread_t thread;
	pthread_mutex_t lock;
	pthread_cond_t wake;
	struct error end; /* Why the link has ended; its code is 0 while the link works. */
	bool hurry, leaving;
	uint32_t n_partners;
	struct partner partners[];
};

/* ---- Under the lock ---- */

static bool is_lost(const struct link *link)
{
	return link->end.code == -ENOTRECOVERABLE;
}

static void end_with(struct link *link, const struct error *why)
{
	if (is_lost(link))
		return;
	link->end = *why;
	eventfd_write(link->alarm, 1);
}

static int note_result(struct link *link, int result, struct error *why)
{
	if (result < 0) {
		why->code = -ENOTRECOVERABLE;
		end_with(link, why);
	}
	return result;
}

static void start(struct link *link, struct transfer *transfer, struct message message, bool sending)
{
	struct transport *t = link->transport;
	struct error why;

	transfer->active =
		!is_lost(link) &&
		note_result(link, (sending ? t->send : t->receive)(t, message, &transfer->request, &why), &why) == 0;
}

static bool has_ended(struct link *link, struct transfer *transfer)
{
	struct error why;

	if (transfer->active && !is_lost(link) &&
	    note_result(link, link->transport->test(link->transport, transfer->request, &why), &why) > 0)
		transfer->active = false;
	return !transfer->active;
}

static uint32_t rank_of(const struct link *link, const struct partner *partner)
{
	return link->transport->rank ? 0 : 1 + partner - link->partners;
}

static void listen_to(struct link *link, struct partner *partner)
{
	while (!partner->has_left && !is_lost(link) && has_ended(link, &partner->in)) {
		partner->silent_beats = 0;
		partner->has_left = partner->heard == HEARTBEAT_LEAVING;
		if (!partner->has_left)
			start(link, &partner->in,
			      (struct message){ rank_of(link, partner), TAG_HEARTBEAT, &partner->heard, 1 }, false);
		else if (link->transport->rank)
			end_with(link, &(struct error){ -ESHUTDOWN, "rank 0 has stopped" });
		else if (!link->leaving)
			end_with(link, &(struct error){ -ENOTRECOVERABLE, "a rank has stopped" });
	}
}

static void speak_to(struct link *link, struct partner *partner)
{
	if (has_ended(link, &partner->out) && partner->said != HEARTBEAT_LEAVING) {
		partner->said = link->leaving ? HEARTBEAT_LEAVING : HEARTBEAT_ALIVE;
		start(link, &partner->out, (struct message){ rank_of(link, partner), TAG_HEARTBEAT, &partner->said, 1 },
		      true);
	}
}

static void count_silence(struct link *link, struct partner *partner)
{
	struct error why;

	if (!partner->has_left && ++partner->silent_beats > DIV_ROUND_UP(link->timeout_ms * NS_PER_MS, BEAT_NS)) {
		error_format(&why, -ENOTRECOVERABLE, "rank %u has been silent for %.1f s", rank_of(link, partner),
			     link->timeout_ms / 1e3);
		end_with(link, &why);
	}
}

/* Returns whether the heartbeats must go on. They end when a rank is lost, or when all partners have said goodbye. */
static bool exchange_heartbeats(struct link *link, bool beat)
{
	bool parted = link->leaving;

	for (struct partner *partner = link->partners; partner < link->partners + link->n_partners; partner++) {
		listen_to(link, partner);
		if (beat || link->leaving)
			speak_to(link, partner);
		if (beat)
			count_silence(link, partner);
		parted &= partner->has_left && partner->said == HEARTBEAT_LEAVING && !partner->out.active;
		if (!beat && !link->leaving)
			break; /* One test makes progress on all transfers. */
	}
	return !parted && !is_lost(link);
}

static void *keep_beating(void *argument)
{
	struct link *link = argument;
	uint64_t next_beat = 0;

	pthread_mutex_lock(&link->lock);
	for (uint64_t now = now_ns(); exchange_heartbeats(link, now >= next_beat); now = now_ns()) {
		next_beat = now >= next_beat ? now + BEAT_NS : next_beat;

		const uint64_t until = link->hurry || link->leaving ? now + HURRIED_POLL_NS : next_beat;
		pthread_cond_clockwait(&link->wake, &link->lock, CLOCK_MONOTONIC,
				       &(struct timespec){ (time_t)(until / NS_PER_S), (long)(until % NS_PER_S) });
	}
	pthread_mutex_unlock(&link->lock);
	return NULL;
}

static int report_end(const struct link *link, struct error *err)
{
	if (link->end.code && err)
		*err = link->end;
	return link->end.code;
}

/* ---- For any thread ---- */

int link_check(struct link *link, struct error *err)
{
	pthread_mutex_lock(&link->lock);
	int r = report_end(link, err);
	pthread_mutex_unlock(&link->lock);
	return r;
}

void link_send(struct link *link, struct transfer *transfer, struct message message)
{
	pthread_mutex_lock(&link->lock);
	start(link, transfer, message, true);
	pthread_mutex_unlock(&link->lock);
}

void link_receive(struct link *link, struct transfer *transfer, struct message message)
{
	pthread_mutex_lock(&link->lock);
	start(link, transfer, message, false);
	pthread_mutex_unlock(&link->lock);
}

/* Returns 1 if the transfer has completed, 0 if it is still under way, or an error if the link has ended. */
static int poll_once(struct link *link, struct transfer *transfer, struct error *err)
{
	pthread_mutex_lock(&link->lock);
	const bool ended = has_ended(link, transfer);
	const int r = report_end(link, err);

	if (r < 0 && !ended && !is_lost(link))
		link->transport->cancel(link->transport, transfer->request);
	transfer->active &= r == 0;
	pthread_mutex_unlock(&link->lock);
	return r < 0 ? r : ended;
}

static int await(struct link *link, struct transfer *transfer, uint64_t spin_ns, uint64_t limit_ns, struct error *err)
{
	const uint64_t begin = now_ns();
	int r;

	while ((r = poll_once(link, transfer, err)) == 0) {
		const uint64_t waited = now_ns() - begin;

		if (waited >= limit_ns)
			return error_set(err, -ETIMEDOUT, "no message has come");
		if (waited < spin_ns)
			sched_yield();
		else
			nanosleep(&(struct timespec){ 0, (long)MIN(waited / SLEEP_SHARE, MAX_SLEEP_NS) }, NULL);
	}
	return MIN(r, 0);
}

int link_wait(struct link *link, struct transfer *transfer, struct error *err)
{
	return await(link, transfer, SPIN_NS, NEVER, err);
}

int link_wait_eagerly(struct link *link, struct transfer *transfer, struct error *err)
{
	return await(link, transfer, EAGER_SPIN_NS, NEVER, err);
}

int link_wait_for(struct link *link, struct transfer *transfer, uint64_t limit_ns, struct error *err)
{
	return await(link, transfer, SPIN_NS, limit_ns, err);
}

void link_hurry(struct link *link, bool hurry)
{
	pthread_mutex_lock(&link->lock);
	if (hurry && !link->hurry)
		pthread_cond_signal(&link->wake);
	link->hurry = hurry;
	pthread_mutex_unlock(&link->lock);
}

const struct transport *link_transport(const struct link *link)
{
	return link->transport;
}

int link_alarm(const struct link *link)
{
	return link->alarm;
}

int link_open(struct transport *transport, uint32_t timeout_ms, struct link **ret, struct error *err)
{
	const uint32_t n_partners = transport->rank ? 1 : transport->size - 1;
	struct link *link = calloc(1, sizeof *link + n_partners * sizeof *link->partners);

	if (!link)
		return error_no_memory(err);
	*link = (struct link){ transport,
			       timeout_ms,
			       eventfd(0, EFD_CLOEXEC),
			       .lock = PTHREAD_MUTEX_INITIALIZER,
			       .wake = PTHREAD_COND_INITIALIZER,
			       .n_partners = n_partners };

	int r = link->alarm < 0 ? error_errno(err, "cannot start to watch the other ranks")
				: thread_start(&link->thread, "moed-heartbeat", keep_beating, link, err);
	if (r < 0) {
		if (link->alarm >= 0)
			close(link->alarm);
		free(link);
		return r;
	}
	*ret = link;
	return 0;
}

void link_close(struct link *link)
{
	pthread_mutex_lock(&link->lock);
	link->leaving = true;
	pthread_cond_signal(&link->wake);
	pthread_mutex_unlock(&link->lock);
	pthread_join(link->thread, NULL);
	if (!is_lost(link))
		link->transport->close(link->transport);
	close(link->alarm);
	free(link);
}
