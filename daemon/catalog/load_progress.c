#include "daemon/catalog/load_progress.h"

#include <stdarg.h>
#include <stdio.h>

int load_report(struct load_progress *progress, struct error *err, const char *format, ...)
{
	char text[512];
	va_list args;

	if (progress->cancelled)
		return error_set(err, -ECANCELED, "the load was cancelled");
	va_start(args, format);
	vsnprintf(text, sizeof text, format, args);
	va_end(args);
	if (progress->report)
		progress->report(text);
	return 0;
}
