#include "common/text.h"

#include <stddef.h>
#include <stdint.h>

/* Returns the length in bytes of the UTF-8 character at `text`, or 0 if it is a control, a surrogate, too large,
 * overlong or cut short. */
static size_t printable_length(const unsigned char *text)
{
	static const uint32_t least[] = { [2] = 0xa0, [3] = 0x800, [4] = 0x10000 };

	if (*text < 0xc0 || *text >= 0xf8)
		return *text >= ' ' && *text <= '~';

	size_t length = *text >= 0xf0 ? 4 : *text >= 0xe0 ? 3 : 2;
	uint32_t code = *text & 0x7fu >> length;

	for (size_t i = 1; i < length; i++) {
		if (text[i] >> 6 != 2)
			return 0;
		code = code << 6 | (text[i] & 0x3f);
	}
	return code >= least[length] && code <= 0x10ffff && (code < 0xd800 || code > 0xdfff) ? length : 0;
}

void text_make_printable(char *text)
{
	while (*text) {
		size_t length = printable_length((unsigned char *)text);

		if (length)
			text += length;
		else
			*text++ = '?';
	}
}
