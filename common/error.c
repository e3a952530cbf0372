#include "common/error.h"

#include <stdarg.h>
#include <stdio.h>

void error_format(struct error *err, int code, const char *format, ...)
{
	va_list args;

	if (!err)
		return;
	err->code = code;
	err->reason = REASON_NONE;
	va_start(args, format);
	vsnprintf(err->message, sizeof err->message, format, args);
	va_end(args);
}

void error_prefix(struct error *err, const char *format, ...)
{
	char context[sizeof err->message];
	va_list args;

	if (!err)
		return;
	va_start(args, format);
	vsnprintf(context, sizeof context, format, args);
	va_end(args);

	struct error cause = *err;
	error_format(err, cause.code, "%s: %s", context, cause.message);
	err->reason = cause.reason;
}

void error_set_reason(struct error *err, enum reason reason)
{
	if (err)
		err->reason = (uint8_t)reason;
}

void error_append(struct error *err, const char *text)
{
	size_t used = err ? strlen(err->message) : 0;

	if (err)
		snprintf(err->message + used, sizeof err->message - used, "%s", text);
}

void name_list_add(struct name_list *list, const char *name)
{
	size_t used = strlen(list->text);

	snprintf(list->text + used, sizeof list->text - used, "%s%s", used ? ", " : "", name);
}
