#include "client/ggml/report.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static __attribute__((format(printf, 1, 0))) void write_line(const char *format, va_list arguments)
{
	char text[1024];

	vsnprintf(text, sizeof text, format, arguments);
	fprintf(stderr, "libggml-moed: %s\n", text);
}

void report(const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	write_line(format, arguments);
	va_end(arguments);
}

void report_and_exit(const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	write_line(format, arguments);
	va_end(arguments);

	/* exit() would run llama.cpp's destructors while its other threads still run. */
	fflush(stdout);
	_exit(EXIT_FAILURE);
}
