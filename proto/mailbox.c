#include "proto/mailbox.h"

#include <stdio.h>

#include "proto/moe.pb-c.h"

#define MAX_ERRNO 4095

#define ASSERT_OFFSET(field, offset) _Static_assert(offsetof(struct mailbox_page, field) == (offset), #field)

ASSERT_OFFSET(request, 0);
ASSERT_OFFSET(rows, 4);
ASSERT_OFFSET(done, 64);
ASSERT_OFFSET(dead, 68);
ASSERT_OFFSET(asleep, 128);
ASSERT_OFFSET(progress, 192);
ASSERT_OFFSET(failures, 196);
ASSERT_OFFSET(checked, 256);
ASSERT_OFFSET(failure, 320);
ASSERT_OFFSET(end, 832);
_Static_assert(sizeof(struct mailbox_page) <= MAILBOX_CLIENT_OFFSET, "the fields end before the client's part");

void mailbox_failure_write(struct mailbox_failure *record, uint32_t call, const struct error *failure)
{
	record->code = (uint32_t)-failure->code;
	record->reason = failure->reason;
	record->call = call;
	snprintf(record->message, sizeof record->message, "%.*s", (int)sizeof record->message - 1, failure->message);
}

int mailbox_failure_read(const struct mailbox_failure *record, struct error *err)
{
	const struct mailbox_failure copy = *record;

	if (copy.code == 0 || copy.code > MAX_ERRNO)
		return error_set(err, -EPROTO, "the mailbox's page has been overwritten");

	const bool known = protobuf_c_enum_descriptor_get_value(&moe__reason__descriptor, (int)copy.reason);
	int r = error_because(err, -(int)copy.code, known ? (enum reason)copy.reason : REASON_NONE, "%.*s",
			      (int)sizeof copy.message, copy.message);
	if (copy.call)
		error_prefix(err, "prepared call %u", copy.call);
	return r;
}

/* A call that fails meanwhile leaves the two counts apart, so the next check fails too. */
int mailbox_page_take_failure(struct mailbox_page *page, struct error *err)
{
	const unsigned failures = page->failures;

	if (failures == page->checked)
		return 0;

	int r = mailbox_failure_read(&page->failure, err);
	page->checked = failures;
	return r;
}
