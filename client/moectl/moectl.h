/* What moectl's commands share. */
#pragma once

#include <stdbool.h>

#include "common/error.h"

/* Options that every command takes, before or after its name. */
struct globals {
	const char *socket;	  /* NULL selects libmoe's default */
	const char *admin_socket; /* NULL selects the one that goes with it */
	const char *model;	  /* NULL selects the only one */
};

/* A command's option, and where its value goes. */
struct flag {
	const char *name;  /* without the dashes; NULL ends a list */
	const char *value; /* what --help calls the value; NULL for a switch */
	const char *help;
	/* Exactly one is set. */
	bool *on;
	const char **text;
	long *integer;
	double *real;
	double min, max;	    /* of a number */
	const char *const *choices; /* ends with NULL. The value is one of these, and `integer` gets its index */
	bool required;
};

struct command {
	const char *name;
	const char *operands; /* as --help shows them, one word each */
	const char *summary;
	const struct flag *flags;
	int (*run)(const struct globals *globals, char **operands, struct error *err);
	bool takes_program; /* its operands are a whole command line */
};

extern const struct command bench_command, clients_command, decode_command, doctor_command, exec_command,
	features_command, inspect_command, load_command, models_command, placement_command, reload_command, run_command,
	stats_command, synth_command, top_command, tune_command, unload_command, wait_command;
