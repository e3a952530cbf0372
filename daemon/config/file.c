#include "daemon/config/file.h"

#include <ctype.h>
#include <ini.h>
#include <libgen.h>
#include <strings.h>

#include "daemon/config/settings.h"

#define SECTION "moed"
#define BLANKS " \t"
#define NO_BREAK_SPACE "\xc2\xa0" /* what web pages give for a blank */
#define MAX_LINE (2 * PATH_MAX)

struct reading {
	FILE *file;
	const char *folder;
	struct config *config;
	int line;
	int set_on[N_SETTINGS]; /* the line */
	int result;
	struct error *err;
};

/* Gives inih one line. Its own reader would miss a line that ends in CR alone, split a long line without a word, and
 * take an indented line to continue the one before. */
static char *read_line(char *line, int size, void *stream)
{
	struct reading *reading = stream;
	int length = 0, c = EOF;

	if (reading->result < 0 || feof(reading->file))
		return NULL;
	reading->line++;
	while (reading->result == 0 && (c = getc(reading->file)) != EOF && c != '\n' && c != '\r') {
		if (c == (unsigned char)NO_BREAK_SPACE[1] && length && line[length - 1] == NO_BREAK_SPACE[0] &&
		    !memchr(line, '"', length) && !memchr(line, '\'', length)) {
			length--;
			c = ' ';
		}
		if (c == '\0')
			reading->result =
				error_set(reading->err, -EILSEQ, "a NUL byte; if this is UTF-16, save it as UTF-8");
		else if (length == size - 2)
			reading->result = error_set(reading->err, -E2BIG, "the line has over %d bytes", length);
		else if (length || !isblank(c))
			line[length++] = (char)c;
	}
	if (reading->result == 0 && c == '\r' && (c = getc(reading->file)) != '\n')
		ungetc(c, reading->file);
	if (ferror(reading->file))
		reading->result = error_errno(reading->err, "cannot read it");
	line[length] = '\0';
	return reading->result < 0 ? NULL : line;
}

static bool is_spelling_of(const char *key, const char *name)
{
	while (*name && (*key == '_' ? '-' : tolower((unsigned char)*key)) == *name)
		key++, name++;
	return !*key && !*name;
}

static int find_setting(const char *section, const char *key, const struct setting **ret, struct error *err)
{
	if (*section && strcasecmp(section, SECTION) != 0)
		return error_set(err, -EINVAL, "'%s' is under [%s], and the only section is [" SECTION "]", key,
				 section);
	for (*ret = settings; *ret < settings + N_SETTINGS; ++*ret)
		if (is_spelling_of(key + strspn(key, "-"), (*ret)->name))
			return (*ret)->kind != SETTING_FLAG_ONLY
				       ? 0
				       : error_set(err, -EINVAL, "'%s' is only for the command line", key);
	return error_set(err, -EINVAL, "unknown key '%s'; `moed --help` lists them", key);
}

static bool is_comment(const char *text)
{
	return !*text || *text == '#' || *text == ';';
}

/* Takes off the quotes, and a comment after a blank. inih knows nothing of quotes, so it would cut "a ;b" short. */
static int unwrap(const char *text, char value[MAX_LINE], struct error *err)
{
	size_t length = 0;

	if (*text == '"' || *text == '\'') {
		const char *end = strchr(text + 1, *text);

		if (!end)
			return error_set(err, -EINVAL, "the quote is not closed");
		if (!is_comment(end + 1 + strspn(end + 1, BLANKS)))
			return error_set(err, -EINVAL, "text follows the closing quote");
		length = (size_t)(end - ++text);
	} else {
		for (size_t at = 0; !is_comment(text + at); at = length + strspn(text + length, BLANKS))
			length = at + strcspn(text + at, BLANKS);
	}
	snprintf(value, MAX_LINE, "%.*s", (int)length, text);
	return length ? 0 : error_set(err, -EINVAL, "the value is missing");
}

static int assign(struct reading *reading, const char *section, const char *key, const char *text, struct error *err)
{
	const struct setting *setting;
	char value[MAX_LINE];

	int r = find_setting(section, key, &setting, err);
	if (r < 0)
		return r;

	int *set_on = &reading->set_on[setting - settings];
	if (*set_on && setting->kind != SETTING_LIST)
		return error_set(err, -EINVAL, "'%s' is already set on line %d", key, *set_on);
	*set_on = reading->line;

	r = unwrap(text, value, err);
	if (r == 0)
		r = setting_apply(setting, value, reading->folder, reading->config, err);
	if (r < 0)
		error_prefix(err, "%s = %.200s", key, text);
	return r;
}

static int on_pair(void *context, const char *section, const char *key, const char *text)
{
	struct reading *reading = context;

	reading->result = assign(reading, section, key, text, reading->err);
	return reading->result == 0;
}

int config_file_apply(const char *path, struct config *config, struct error *err)
{
	char copy[PATH_MAX];

	snprintf(copy, sizeof copy, "%s", path);
	struct reading reading = { fopen(path, "re"), dirname(copy), config, .err = err };
	if (!reading.file)
		return error_errno(err, "cannot open the config file %s", path);

#if HAVE_INI_VARIABLES /* as on Debian. Elsewhere a line has under 200 bytes, and " ;" ends it even within quotes */
	ini_use_stack = ini_allow_inline_comments = false;
	ini_max_line = ini_initial_alloc = MAX_LINE;
#endif
	int bad_line = ini_parse_stream(read_line, &reading, on_pair, &reading);
	fclose(reading.file);
	if (bad_line < 0)
		return error_no_memory(err);
	if (bad_line && (reading.result == 0 || bad_line < reading.line))
		return error_set(err, -EINVAL, "%s:%d: expected KEY = VALUE", path, bad_line);
	if (reading.result < 0)
		error_prefix(err, "%s:%d", path, reading.line);
	return reading.result;
}
