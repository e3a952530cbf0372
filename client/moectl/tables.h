/* The lines of text that stats, clients and top have in common. A table has as many columns as fit in `width`. */
#pragma once

#include "client/moectl/document.h"

#define FULL_WIDTH 1000

/* These two print from the daemon's statistics. */
void print_summary(FILE *out, const json_object *stats);
void print_usage(FILE *out, const json_object *stats, int width);

/* Prints a heading and at most `most` clients, the busiest first. */
void print_clients(FILE *out, json_object *clients, bool recent, size_t most, int width);

/* Prints no end of line, and returns its width. A NULL report gives the headings, and a NULL file only measures. */
int print_routing(FILE *out, const json_object *report, int width);
