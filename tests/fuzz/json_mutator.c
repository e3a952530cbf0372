/* Mutations of bytes nearly always break the syntax, and then reach nothing behind the parser. So half of these replace
 * a whole value. */
#include "common/util.h"
#include "tests/fuzz/fuzz.h"

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t max_size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed);

static const char *const values[] = {
	"null",	       "true",	 "false",  "0",		  "1",		"2",
	"3",	       "-1",	 "64",	   "1025",	  "4294967296", "9223372036854775808",
	"0.5",	       "1e39",	 "NaN",	   "\"\"",	  "\"x\"",	"[]",
	"[0]",	       "[1, 1]", "[null]", "[\"x\", {}]", "{}",		"{\"x\": 1}",
	"{\"(\": {}}",
};

struct span {
	size_t start, end;
};

/* What follows a colon at or after a random place, to the end of its value. Brackets in strings are not told apart. */
static struct span choose_value(const uint8_t *data, size_t size, unsigned *seed)
{
	struct span span = { (size_t)rand_r(seed) % size };
	int depth = 0;

	while (span.start < size && data[span.start++] != ':')
		continue;
	for (span.end = span.start; span.end < size; span.end++) {
		uint8_t c = data[span.end];

		depth += (c == '[' || c == '{') - (c == ']' || c == '}');
		if (depth < 0 || (depth == 0 && c == ','))
			break;
	}
	return span;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed)
{
	char text[256];

	if (size == 0 || rand_r(&seed) % 2)
		return LLVMFuzzerMutate(data, size, max_size);

	struct span target = choose_value(data, size, &seed), other = choose_value(data, size, &seed);
	if (rand_r(&seed) % 4)
		snprintf(text, sizeof text, "%s", values[rand_r(&seed) % ARRAY_SIZE(values)]);
	else
		snprintf(text, sizeof text, "%.*s", (int)(other.end - other.start), (const char *)data + other.start);

	size_t length = strlen(text), rest = size - target.end;
	if (target.start + length + rest > max_size)
		return LLVMFuzzerMutate(data, size, max_size);
	memmove(data + target.start + length, data + target.end, rest);
	memcpy(data + target.start, text, length); /* NOLINT(bugprone-not-null-terminated-result) */
	return target.start + length + rest;
}
