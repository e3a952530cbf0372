/* Finds the command, parses its flags from its table, and runs it. */
#include <getopt.h>
#include <moe.h>
#include <stdio.h>
#include <stdlib.h>

#include "client/moectl/moectl.h"
#include "common/log.h"
#include "common/util.h"

#define EXIT_USAGE 2
#define MAX_FLAGS 32
#define FIRST_FLAG_VALUE 256 /* what getopt returns for the first flag: above every character */

static const struct command *const commands[] = {
	&exec_command,	    &wait_command,     &doctor_command, &stats_command,	 &top_command,	  &models_command,
	&clients_command,   &features_command, &load_command,	&unload_command, &reload_command, &tune_command,
	&placement_command, &inspect_command,  &decode_command, &run_command,	 &bench_command,  &synth_command,
};

static struct globals globals;
static bool help, help_all, version;

static const struct flag global_flags[] = {
	{ "socket", "PATH", "the daemon's socket (default $MOED_SOCKET, or " MOE_DEFAULT_SOCKET ")",
	  .text = &globals.socket },
	{ "admin-socket", "PATH", "its admin socket (default $MOED_ADMIN_SOCKET, or the one that goes with the socket)",
	  .text = &globals.admin_socket },
	{ "model", "NAME", "may be left out when the daemon serves one model", .text = &globals.model },
	{ "help", NULL, "show this and exit", .on = &help },
	{ "help-all", NULL, "show the options of every command and exit", .on = &help_all },
	{ "version", NULL, "show the version and exit", .on = &version },
	{ NULL },
};

static void print_flags(const struct flag *flags)
{
	for (const struct flag *flag = flags; flag && flag->name; flag++) {
		int width = printf("  --%s %s", flag->name, flag->value ? flag->value : "");

		printf("%*s%s\n", MAX(23 - width, 2), "", flag->help);
	}
}

static void print_commands(void)
{
	size_t width = 0;

	for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
		width = MAX(width, strlen(commands[i]->name));
	for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
		printf("  %-*s  %s\n", (int)width, commands[i]->name, commands[i]->summary);
}

static void print_help(const struct command *command)
{
	if (command) {
		printf("Usage: moectl %s [OPTION...] %s\n\n%s\n\n", command->name,
		       command->operands ? command->operands : "", command->summary);
		print_flags(command->flags);
	} else {
		puts("Usage: moectl [OPTION...] COMMAND\n\nCommands, each with its own --help:");
		print_commands();
		puts("\nOptions:");
	}
	print_flags(global_flags);
}

/* In the form from which help2man makes the manual page. */
static void print_all_help(void)
{
	puts("Usage: moectl [OPTION...] COMMAND\n\nOperates and tests a moed daemon.\n\nOptions:");
	print_flags(global_flags);
	puts("\n*Commands*");
	for (size_t i = 0; i < ARRAY_SIZE(commands); i++) {
		const struct command *command = commands[i];

		printf("\n%s%s%s:\n\n%s.\n\n", command->name, command->operands ? " " : "",
		       command->operands ? command->operands : "", command->summary);
		print_flags(command->flags);
	}
}

static int set_choice(const struct flag *flag, const char *text, struct error *err)
{
	struct name_list list = { "" };

	for (long i = 0; flag->choices[i]; i++) {
		if (strcmp(flag->choices[i], text) == 0) {
			*flag->integer = i;
			return 0;
		}
		name_list_add(&list, flag->choices[i]);
	}
	return error_set(err, -EINVAL, "--%s %s: expected one of %s", flag->name, text, list.text);
}

static int set_flag(const struct flag *flag, const char *text, struct error *err)
{
	if (flag->choices)
		return set_choice(flag, text, err);
	if (flag->on) {
		*flag->on = true;
		return 0;
	}
	if (flag->text) {
		*flag->text = text;
		return 0;
	}

	char *end;
	double value =
		flag->integer ? (double)(*flag->integer = strtol(text, &end, 10)) : (*flag->real = strtod(text, &end));
	if (end == text || *end || !(value >= flag->min && value <= flag->max))
		return error_set(err, -EINVAL, "--%s %s: expected a %snumber from %.15g to %.15g", flag->name, text,
				 flag->integer ? "whole " : "", flag->min, flag->max);
	return 0;
}

/* Parsing stops at the name of a command or of a program. Other operands may mix with flags. */
static int parse_flags(const struct command *command, int argc, char **argv, struct error *err)
{
	const struct flag *lists[] = { global_flags, command ? command->flags : NULL }, *flags[MAX_FLAGS];
	struct option options[MAX_FLAGS + 1] = { 0 };
	bool given[MAX_FLAGS] = { false };
	int n = 0, r = 0, found;

	for (size_t i = 0; i < ARRAY_SIZE(lists); i++) {
		for (const struct flag *flag = lists[i]; flag && flag->name && n < MAX_FLAGS; flag++, n++) {
			flags[n] = flag;
			options[n] = (struct option){ flag->name, flag->value != NULL, NULL, FIRST_FLAG_VALUE + n };
		}
	}

	const char *letters = command && !command->takes_program ? ":h" : "+:h";
	optind = 0;
	while (r == 0 && (found = getopt_long(argc, argv, letters, options, NULL)) != -1) {
		if (found == 'h')
			help = true;
		else if (found == ':')
			r = error_set(err, -EINVAL, "%s needs a value", argv[optind - 1]);
		else if (found == '?' && optopt > 0 && optopt < FIRST_FLAG_VALUE)
			r = error_set(err, -EINVAL, "unknown option -%c", optopt);
		else if (found < FIRST_FLAG_VALUE || found >= FIRST_FLAG_VALUE + n)
			r = error_set(err, -EINVAL, "unknown option %s", argv[optind - 1]);
		else if ((r = set_flag(flags[found - FIRST_FLAG_VALUE], optarg, err)) == 0)
			given[found - FIRST_FLAG_VALUE] = true;
	}
	for (int i = 0; r == 0 && i < n && !help && !version; i++)
		if (flags[i]->required && !given[i])
			r = error_set(err, -EINVAL, "--%s is required: %s", flags[i]->name, flags[i]->help);
	return r;
}

static int check_operands(const struct command *command, int given, struct error *err)
{
	const char *words = command->operands ? command->operands : "";
	int wanted = *words != '\0';

	for (const char *c = words; *c; c++)
		wanted += *c == ' ';
	if (command->takes_program ? given == 0 : given != wanted)
		return error_set(err, -EINVAL, "%s takes %s", command->name, wanted ? words : "no operands");
	return 0;
}

static int parse(int argc, char **argv, const struct command **ret, char ***ret_operands, struct error *err)
{
	int r = parse_flags(NULL, argc, argv, err);
	if (r < 0)
		return r;
	if (optind < argc && strcmp(argv[optind], "help") == 0) {
		help = true;
		optind++;
	}
	if (optind == argc)
		return help || help_all || version ? 0 : error_set(err, -EINVAL, "name a command");

	argc -= optind;
	argv += optind;
	for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
		if (strcmp(commands[i]->name, argv[0]) == 0)
			*ret = commands[i];
	if (!*ret)
		return error_set(err, -EINVAL, "unknown command '%s'", argv[0]);

	r = parse_flags(*ret, argc, argv, err);
	*ret_operands = argv + optind;
	return r < 0 || help || version ? r : check_operands(*ret, argc - optind, err);
}

int main(int argc, char **argv)
{
	const struct command *command = NULL;
	char **operands = NULL;
	struct error err;

	if (parse(argc, argv, &command, &operands, &err) < 0) {
		log_error("%s (see moectl %s%s--help)", err.message, command ? command->name : "", command ? " " : "");
		return EXIT_USAGE;
	}

	int r = 0;
	if (version)
		puts("moectl " MOED_VERSION);
	else if (help_all)
		print_all_help();
	else if (help || !command)
		print_help(command);
	else
		r = command->run(&globals, operands, &err);
	if (r == 0 && fflush(stdout) != 0)
		r = error_errno(&err, "cannot write the output");
	if (r < 0)
		log_error("%s", err.message);
	return r < 0 ? EXIT_FAILURE : EXIT_SUCCESS;
}
