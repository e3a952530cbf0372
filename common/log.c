#include "common/log.h"

#include <errno.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <syslog.h>
#include <unistd.h>

#include "common/text.h"

static const struct {
	const char *label;
	int priority;
} levels[] = {
	[LOG_LEVEL_ERROR] = { "error: ", LOG_ERR },
	[LOG_LEVEL_WARNING] = { "warning: ", LOG_WARNING },
	[LOG_LEVEL_INFO] = { "", LOG_INFO },
	[LOG_LEVEL_DEBUG] = { "debug: ", LOG_DEBUG },
};

static _Atomic enum log_level last_shown = LOG_LEVEL_INFO;

void log_set_level(enum log_level level)
{
	last_shown = level;
}

/* The variable is inherited by programs whose output goes elsewhere, so it names the stream. */
static bool goes_to_journal(void)
{
	const char *journal = getenv("JOURNAL_STREAM");
	struct stat status;
	char stream[48];

	if (!journal || fstat(STDERR_FILENO, &status) < 0)
		return false;
	snprintf(stream, sizeof stream, "%ju:%ju", (uintmax_t)status.st_dev, (uintmax_t)status.st_ino);
	return strcmp(stream, journal) == 0;
}

void log_line(enum log_level level, const char *format, ...)
{
	char text[1024];
	va_list args;

	if (level > last_shown)
		return;
	va_start(args, format);
	vsnprintf(text, sizeof text, format, args);
	va_end(args);

	/* Lines quote names from clients and files, which must not forge a line or drive the terminal. */
	text_make_printable(text);
	if (goes_to_journal())
		fprintf(stderr, "<%d>%s\n", levels[level].priority, text);
	else
		fprintf(stderr, "%s: %s%s\n", program_invocation_short_name, levels[level].label, text);
}
