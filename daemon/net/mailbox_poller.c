#include "daemon/net/mailbox_poller.h"

#include "common/util.h"

/* A page is polled for this long, which covers the client's own work between two layers. */
#define AWAKE_NS (5 * NS_PER_MS)
#define POLL_INTERVAL_NS (50 * NS_PER_US)

void mailbox_poller_remove(struct polled_page *polled)
{
	struct mailbox_poller *poller = polled->poller;

	if (!poller)
		return;
	TAILQ_REMOVE(&poller->awake, polled, link);
	poller->n_awake--;
	polled->poller = NULL;
}

void mailbox_poller_add(struct mailbox_poller *poller, struct polled_page *polled)
{
	mailbox_poller_remove(polled);
	polled->page->asleep = false;
	polled->poller = poller;
	polled->until_ns = now_ns() + AWAKE_NS;
	TAILQ_INSERT_TAIL(&poller->awake, polled, link);
	poller->n_awake++;
}

void mailbox_poller_pause(struct mailbox_poller *poller)
{
	if (poller->n_awake)
		timer_stop(&poller->timer);
}

bool mailbox_poller_has_request(const struct mailbox_poller *poller)
{
	const struct polled_page *polled;

	TAILQ_FOREACH (polled, &poller->awake, link)
		if (polled->page->request)
			return true;
	return false;
}

/* The last look comes after `asleep` is set, so a client that posts and then finds it clear has been seen. */
static void look(struct polled_page *polled, uint64_t now)
{
	struct mailbox_page *page = polled->page;
	const bool is_last = now >= polled->until_ns;

	if (is_last)
		page->asleep = true;

	const uint32_t id = page->request ? atomic_exchange(&page->request, 0) : 0;
	if (id || is_last)
		mailbox_poller_remove(polled);
	if (id)
		polled->on_request(polled, id);
}

/* A page whose call ends at once comes back at the tail, and the count keeps it from having a second turn. */
static void take_requests(struct mailbox_poller *poller)
{
	if (poller->n_awake == 0)
		return;

	const uint64_t now = now_ns();
	struct polled_page *polled = TAILQ_FIRST(&poller->awake);

	for (size_t left = poller->n_awake; left > 0; left--) {
		struct polled_page *next = TAILQ_NEXT(polled, link);

		look(polled, now);
		polled = next;
	}
}

void mailbox_poller_run(struct mailbox_poller *poller)
{
	take_requests(poller);
	if (poller->n_awake)
		timer_fire_by(&poller->timer, now_ns() + POLL_INTERVAL_NS);
}

/* The timer only has to make the loop come round. */
static void on_timer(struct timer *timer)
{
}

static void on_after_io(uv_check_t *check)
{
	take_requests(container_of(check, struct mailbox_poller, after_io));
}

int mailbox_poller_open(struct mailbox_poller *poller, uv_loop_t *loop, struct error *err)
{
	TAILQ_INIT(&poller->awake);
	uv_check_init(loop, &poller->after_io);
	uv_check_start(&poller->after_io, on_after_io);
	uv_unref((uv_handle_t *)&poller->after_io);
	return timer_init(&poller->timer, loop, on_timer, err);
}

void mailbox_poller_close(struct mailbox_poller *poller)
{
	timer_close(&poller->timer);
}
