/* doctor: looks for what keeps this user from using the daemon, and says how to mend it. */
#include "client/moectl/doctor.h"

#include <stdarg.h>

#include "client/moectl/document.h"
#include "common/text.h"

static bool as_json;

void find(struct examination *examination, const char *check, enum verdict verdict, const char *remedy,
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

	examination->problems += verdict == VERDICT_PROBLEM;
	json_add_text(out, "check", check);
	json_add_text(out, "status", names[verdict]);
	json_add_text(out, "detail", detail);
	if (remedy)
		json_add_text(out, "remedy", remedy);
	if (as_json)
		return;
	printf("%-8s %-14s%s\n", names[verdict], check, detail);
	if (remedy)
		printf("%-23sRemedy: %s\n", "", remedy);
	fflush(stdout); /* the next check may hang in a driver */
}

static void examine_library(struct examination *examination)
{
	if (strcmp(moe_version(), MOED_VERSION) == 0)
		find_ok(examination, "versions", "moectl and libmoe %s", MOED_VERSION);
	else
		find(examination, "versions", VERDICT_WARNING,
		     "remove the other libmoe; `ldd $(which moectl)` shows it",
		     "moectl is %s, and the libmoe that it loaded %s", MOED_VERSION, moe_version());
}

static int doctor_run(const struct globals *globals, char **operands, struct error *err)
{
	json_object *root = json_object_new_object();
	struct examination examination = { globals, json_add(root, "findings", json_object_new_array()) };

	examine_library(&examination);
	if (examine_sockets(&examination))
		examine_daemon(&examination);
	examine_gpus(&examination);
	if (as_json)
		print_json(root);
	else
		json_object_put(root);
	if (examination.problems)
		return error_set(err, -EIO, "%u problem%s found", examination.problems,
				 examination.problems == 1 ? "" : "s");
	return 0;
}

static const struct flag flags[] = {
	{ "json", NULL, "print JSON", .on = &as_json },
	{ NULL },
};

const struct command doctor_command = { "doctor", NULL, "Check the sockets, the daemon, the driver and the GPUs", flags,
					doctor_run };
