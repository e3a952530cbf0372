/* Messages go straight to standard error, because some of llama.cpp's programs silence ggml's log. */
#pragma once

void report(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Reports a fault that trying again cannot mend, and ends the program. llama.cpp ignores many of a back end's failures,
 * and would run its own experts, or fail every request. */
_Noreturn void report_and_exit(const char *format, ...) __attribute__((format(printf, 1, 2)));
