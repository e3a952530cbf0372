#include "kernels/cpu/family.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#define MAX_FAMILIES 3

/* Best first. */
static size_t list_runnable(const struct family *families[MAX_FAMILIES])
{
	size_t n = 0;

#if defined(__x86_64__)
	unsigned eax, ebx, ecx, edx;
	bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);

	if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw"))
		families[n++] = &family_avx512;
	if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c)
		families[n++] = &family_avx2;
#elif defined(__aarch64__)
	if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
		families[n++] = &family_neon;
#endif
	families[n++] = &family_portable;
	return n;
}

int family_select(const char *name, const struct family **ret, struct error *err)
{
	const struct family *families[MAX_FAMILIES];
	size_t n = list_runnable(families);
	struct name_list choices = { "" };

	for (size_t i = 0; i < n; i++) {
		if (!name || strcmp(name, families[i]->name) == 0) {
			*ret = families[i];
			return 0;
		}
		name_list_add(&choices, families[i]->name);
	}
	return error_set(err, -ENOTSUP, "no CPU kernels named '%s' run on this processor; the choices are %s", name,
			 choices.text);
}
