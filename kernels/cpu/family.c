#include "kernels/cpu/family.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

/* Families with one kind of vector share all kernels but those that an extension makes faster. */
static struct family variant(const struct family *base, const char *name, gemm_fn *dot_gemm)
{
	struct family family = *base;

	family.name = name;
	family.dot_gemm = dot_gemm;
	return family;
}

size_t family_list(struct family families[MAX_FAMILIES])
{
	size_t n = 0;

#if defined(__x86_64__)
	unsigned eax, ebx, ecx, edx;
	const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
	const bool avx_vnni = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & bit_AVXVNNI);
	const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c;
	const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
	const bool avx512_vnni = avx512 && __builtin_cpu_supports("avx512vnni");

	/* The BF16 dot product has been measured only on AMD's processors. */
	if (avx512_vnni && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd")) {
		families[n] = variant(&family_avx512, "avx512-bf16", dot_gemm_avx512_vnni);
		families[n++].takes_bf16 = true;
	}
	if (avx512_vnni)
		families[n++] = variant(&family_avx512, "avx512-vnni", dot_gemm_avx512_vnni);
	if (avx512)
		families[n++] = variant(&family_avx512, "avx512", dot_gemm_avx512);
	if (avx2 && avx_vnni)
		families[n++] = variant(&family_avx2, "avx-vnni", dot_gemm_avx_vnni);
	if (avx2)
		families[n++] = variant(&family_avx2, "avx2", dot_gemm_avx2);
#elif defined(__aarch64__)
	const bool dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;

	if (dot && getauxval(AT_HWCAP2) & HWCAP2_I8MM)
		families[n++] = variant(&family_neon, "neon-i8mm", dot_gemm_neon_i8mm);
	if (dot)
		families[n++] = variant(&family_neon, "neon", dot_gemm_neon);
#endif
	families[n++] = variant(&family_portable, "portable", NULL);
	return n;
}
