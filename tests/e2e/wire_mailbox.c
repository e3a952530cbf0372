#include "tests/e2e/wire_mailbox.h"

#include <sys/mman.h>
#include <unistd.h>

static void *map_reply(size_t size)
{
	void *data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, wire_fd, 0);

	ck_assert_ptr_ne(data, MAP_FAILED);
	return data;
}

struct wire_layer_call wire_layer_call(uint32_t rows, unsigned seed)
{
	struct wire_layer_call call = { wire_submission(2 * rows), .bytes = sizeof(float) * rows * HIDDEN };
	Moe__Submit *submit = call.submit;

	call.x = map_reply(2 * call.bytes);
	call.y = call.x + (size_t)rows * HIDDEN;
	for (float *value = call.x; value < call.y; value++)
		*value = (float)rand_r(&seed) / (float)RAND_MAX - 0.5f;
	submit->rows = rows;
	submit->y = memcpy(scratch(sizeof *submit->y), submit->x, sizeof *submit->y);
	submit->y->offset = call.bytes;
	return call;
}

static int try_command(Moe__Command *command, const Moe__Reply **ret)
{
	wire_send(command);
	*ret = wire_reply();
	if (!*ret)
		return error_set((struct error *)&err, -ECONNRESET, "the daemon hung up");
	if ((*ret)->body_case != MOE__REPLY__BODY_ERROR)
		return 0;
	return error_set((struct error *)&err, -(int)(*ret)->error->code, "%s", (*ret)->error->message);
}

int wire_mailbox_open(struct wire_mailbox *ret)
{
	Moe__OpenBell bell = MOE__OPEN_BELL__INIT;
	const Moe__Reply *reply;

	*ret = (struct wire_mailbox){ .watch = { .bell = -1, .timeout_ms = UINT32_MAX } };
	int r = try_command(COMMAND(OPEN_MAILBOX, open_mailbox, &(Moe__OpenMailbox)MOE__OPEN_MAILBOX__INIT), &reply);
	if (r < 0)
		return r;
	ret->id = bell.mailbox = reply->id;
	ret->watch.page = map_reply(MAILBOX_BYTES);

	r = try_command(COMMAND(OPEN_BELL, open_bell, &bell), &reply);
	if (r == 0)
		ret->watch.bell = dup(wire_fd);
	return r;
}

int wire_prepare(const struct wire_mailbox *mailbox, Moe__Submit *submit, uint32_t *ret_id)
{
	Moe__Prepare prepare = MOE__PREPARE__INIT;
	const Moe__Reply *reply;

	prepare.mailbox = mailbox->id;
	prepare.call = submit;
	int r = try_command(COMMAND(PREPARE, prepare, &prepare), &reply);
	*ret_id = r == 0 ? reply->prepared->call : 0;
	return r;
}

void wire_post(struct wire_mailbox *mailbox, uint32_t id)
{
	mailbox_page_post(mailbox->watch.page, id);
	mailbox_watch_wake(&mailbox->watch);
}

int wire_join(struct wire_mailbox *mailbox, struct moe_error *failure)
{
	while (!mailbox_page_passes(mailbox->watch.page)) /* bounded by the test's timeout */
		usleep(50);

	int r = mailbox_page_take_failure(mailbox->watch.page, (struct error *)failure);
	return r < 0 ? r : mailbox_watch_check(&mailbox->watch, (struct error *)failure);
}
