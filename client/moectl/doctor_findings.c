/* Records what `moectl doctor` finds, and prints it. */
#include <stdarg.h>

#include "client/moectl/doctor.h"
#include "common/text.h"

void add_finding(struct examination *examination, const char *check, enum severity severity, const char *remedy,
		 const char *format, ...)
{
	static const char *const names[] = { "ok", "warning", "problem" };
	json_object *out = json_add(examination->findings, NULL, json_object_new_object());
	char detail[1024];
	va_list args;

	va_start(args, format);
	vsnprintf(detail, sizeof detail, format, args);
	va_end(args);
	text_make_printable(detail);

	examination->problems += severity == SEVERITY_PROBLEM;
	json_add_text(out, "check", check);
	json_add_text(out, "status", names[severity]);
	json_add_text(out, "detail", detail);
	if (remedy)
		json_add_text(out, "remedy", remedy);
	if (as_json) /* the findings are then printed together at the end */
		return;
	printf("%-8s %-14s%s\n", names[severity], check, detail);
	if (remedy)
		printf("%-23sRemedy: %s\n", "", remedy);
	fflush(stdout); /* the next check may hang in a driver */
}
