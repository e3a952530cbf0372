#include "common/experts_digest.h"

#include "common/hash.h"
#include "common/util.h"

/* An expert's weights are cut into this many bands, with a sample in each. Merged gate and up each get half of them. */
#define BANDS 4
#define SAMPLE_BYTES 256
#define TOP_BIT (UINT64_C(1) << 63)

static const char *const matrix_names[] = { "gate", "up", "gate_up", "down" };
static const char *const part_names[] = { "weight", "bias", "scale" };

/* Returns the text that follows a prefix. It returns NULL if the text lacks the prefix, or is NULL itself. */
static const char *after(const char *text, const char *prefix)
{
	return text && strncmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : NULL;
}

static bool parse_layer(const char **text, uint32_t *ret)
{
	const size_t digits = strspn(*text, "0123456789");

	*ret = 0;
	for (size_t i = 0; i < digits; i++)
		*ret = *ret * 10 + (uint32_t)(*(*text)++ - '0');
	return digits > 0 && digits < 10;
}

bool experts_name_parse(const char *text, struct experts_name *ret)
{
	uint32_t layer;

	text = after(text, "blk.");
	if (!text || !parse_layer(&text, &layer))
		return false;
	for (enum experts_matrix matrix = 0; matrix < N_EXPERTS_MATRICES; matrix++) {
		const char *suffix = after(after(after(text, ".ffn_"), matrix_names[matrix]), "_exps.");

		for (enum experts_part part = 0; suffix && part < N_EXPERTS_PARTS; part++) {
			if (strcmp(suffix, part_names[part]) == 0) {
				*ret = (struct experts_name){ layer, matrix, part };
				return true;
			}
		}
	}
	return false;
}

static int hash_range(uint64_t *hash, const struct experts_tensor *tensor, uint64_t offset, uint64_t size,
		      struct error *err)
{
	uint8_t piece[4096];

	for (uint64_t done = 0; done < size; done += sizeof piece) {
		const size_t n = MIN(size - done, sizeof piece);

		int r = tensor->read(tensor->source, offset + done, n, piece, err);
		if (r < 0)
			return r;
		*hash = hash_add(*hash, piece, n);
	}
	return 0;
}

/* A sample's place within its band depends on the band's number, so that the samples meet many rows and columns. */
static int hash_samples(uint64_t *hash, const struct experts_tensor *tensor, struct error *err)
{
	const uint64_t bands = BANDS * MAX(tensor->dims[2], 1);
	const uint64_t band_size = tensor->size / bands, size = MIN(band_size, SAMPLE_BYTES);
	int r = 0;

	for (uint64_t band = 0; r == 0 && band < bands; band++) {
		const uint64_t start = hash_add(HASH_START, &band, sizeof band) % (band_size - size + 1);

		r = hash_range(hash, tensor, band * band_size + start, size, err);
	}
	return r;
}

int experts_digest_add(uint64_t *digest, const struct experts_tensor *tensor, struct error *err)
{
	const uint64_t role[] = { tensor->name.matrix, tensor->name.part, tensor->type };
	uint64_t hash = hash_add(hash_add(HASH_START, role, sizeof role), tensor->dims, sizeof tensor->dims);

	int r = tensor->name.part == EXPERTS_WEIGHT ? hash_samples(&hash, tensor, err)
						    : hash_range(&hash, tensor, 0, tensor->size, err);
	if (r == 0)
		*digest = (*digest + hash) | TOP_BIT; /* The low 63 bits are a sum, so they ignore the order. */
	return r;
}
