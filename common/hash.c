#include "common/hash.h"

#include <stdio.h>

uint64_t hash_add(uint64_t hash, const void *data, size_t size)
{
	for (size_t i = 0; i < size; i++)
		hash = (hash ^ ((const uint8_t *)data)[i]) * UINT64_C(0x100000001b3);
	return hash;
}

int hash_add_program(uint64_t hash, uint64_t *ret, struct error *err)
{
	FILE *program = fopen("/proc/self/exe", "re");
	char piece[1 << 14];

	if (!program)
		return error_errno(err, "cannot read the daemon's own program");
	for (size_t n; (n = fread(piece, 1, sizeof piece, program));)
		hash = hash_add(hash, piece, n);
	fclose(program);
	*ret = hash;
	return 0;
}
