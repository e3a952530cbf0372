#include "common/log.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <syslog.h>
#include <unistd.h>

#include "common/text.h"
#include "common/thread.h"

#define TEXT_SIZE 1024
#define LINE_SIZE (TEXT_SIZE + 96)
#define QUEUE_SIZE 65536
#define LINE_PATIENCE_NS (100 * NS_PER_MS)
#define FLUSH_PATIENCE_NS (500 * NS_PER_MS)

/* log_limited() lets a burst of warnings through at once, and then one in each interval. */
#define LIMITED_BURST 20
#define LIMITED_INTERVAL_NS (5 * NS_PER_S)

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

/* JOURNAL_STREAM is inherited by programs whose output goes elsewhere, so its device and inode must match those of
 * standard error. */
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

/* ---- The writer's thread ---- */

static struct {
	pthread_mutex_t lock;
	pthread_cond_t changed;
	bool started;
	/* A line was not written in time, so callers do not wait for theirs until the queue has emptied. */
	bool behind;
	uint64_t dropped;
	size_t used;
	char queue[QUEUE_SIZE];
} writer = { PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER };

/* Returns the length of the line. */
static size_t format_line(char line[LINE_SIZE], enum log_level level, const char *text)
{
	int n = goes_to_journal() ? snprintf(line, LINE_SIZE, "<%d>%s\n", levels[level].priority, text)
				  : snprintf(line, LINE_SIZE, "%.64s: %s%s\n", program_invocation_short_name,
					     levels[level].label, text);

	return MIN((size_t)n, LINE_SIZE - 1);
}

static void report_dropped(void)
{
	char text[TEXT_SIZE];

	snprintf(text, sizeof text, "%" PRIu64 " lines were dropped while the log was blocked", writer.dropped);
	writer.used = format_line(writer.queue, LOG_LEVEL_WARNING, text);
	writer.dropped = 0;
}

/* Other threads only append to the queue, so the lines at its start can be written without the lock. */
static void *write_queue(void *unused)
{
	pthread_mutex_lock(&writer.lock);
	for (;;) {
		while (writer.used == 0)
			pthread_cond_wait(&writer.changed, &writer.lock);

		size_t size = writer.used;
		pthread_mutex_unlock(&writer.lock);
		ssize_t n = TEMP_FAILURE_RETRY(write(STDERR_FILENO, writer.queue, size));
		size_t done = n < 0 ? size : (size_t)n;
		pthread_mutex_lock(&writer.lock);

		memmove(writer.queue, writer.queue + done, writer.used -= done);
		if (writer.used == 0 && writer.dropped)
			report_dropped();
		writer.behind &= writer.used > 0;
		pthread_cond_broadcast(&writer.changed);
	}
	return NULL;
}

/* The caller holds the lock. Returns whether the queue has become empty. */
static bool await_writer(uint64_t patience_ns)
{
	const uint64_t end = now_ns() + patience_ns;
	const struct timespec until = { (time_t)(end / NS_PER_S), (long)(end % NS_PER_S) };

	while (writer.used && pthread_cond_clockwait(&writer.changed, &writer.lock, CLOCK_MONOTONIC, &until) == 0)
		continue;
	return writer.used == 0;
}

int log_start_writer(struct error *err)
{
	pthread_t thread;

	const sigset_t before = signals_block_all(); /* The program's own threads may be holding them back. */
	int r = thread_start(&thread, "moed-log", write_queue, NULL, err);
	signals_restore(&before);
	if (r < 0)
		return r;
	pthread_detach(thread);
	writer.started = true;
	return 0;
}

void log_flush(void)
{
	pthread_mutex_lock(&writer.lock);
	await_writer(FLUSH_PATIENCE_NS);
	pthread_mutex_unlock(&writer.lock);
}

/* While the log keeps up, this returns with the line written, so that a crash loses none. */
static void queue_line(const char *line, size_t size)
{
	pthread_mutex_lock(&writer.lock);
	if (writer.dropped || size > QUEUE_SIZE - writer.used) {
		writer.dropped++;
	} else {
		memcpy(writer.queue + writer.used, line, size);
		writer.used += size;
		pthread_cond_broadcast(&writer.changed);
		if (!writer.behind && !await_writer(LINE_PATIENCE_NS))
			writer.behind = true;
	}
	pthread_mutex_unlock(&writer.lock);
}

/* ---- Lines ---- */

void log_line(enum log_level level, const char *format, ...)
{
	char text[TEXT_SIZE], line[LINE_SIZE];
	va_list args;

	if (level > last_shown)
		return;
	va_start(args, format);
	vsnprintf(text, sizeof text, format, args);
	va_end(args);

	/* Lines quote names from clients and files, which must not forge a line or drive the terminal. */
	text_make_printable(text);

	size_t size = format_line(line, level, text);
	if (writer.started)
		queue_line(line, size);
	else
		fputs(line, stderr);
}

void log_limited(struct log_limit *limit, const char *format, ...)
{
	const uint64_t now = now_ns();
	char text[TEXT_SIZE];
	va_list args;

	limit->budget = (struct budget){ 1, LIMITED_BURST * LIMITED_INTERVAL_NS, limit->budget.paid_ns };
	if (budget_ready_ns(&limit->budget) > now) {
		limit->left_out++;
		return;
	}
	budget_spend(&limit->budget, LIMITED_INTERVAL_NS, now);
	if (limit->left_out)
		log_warning("%" PRIu64 " warnings like the next came too quickly to list", limit->left_out);
	limit->left_out = 0;
	va_start(args, format);
	vsnprintf(text, sizeof text, format, args);
	va_end(args);
	log_warning("%s", text);
}
