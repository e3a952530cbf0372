/* Marks for plain loops that the compiler turns into vector code. */
#pragma once

#include <features.h>

/* Such a function is always inlined, so that its loops see the caller's constants. */
#define TEMPLATE static inline __attribute__((always_inline))

/* The iterations of the next loop write nothing that another one reads. */
#ifdef __clang__
#define INDEPENDENT
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

/* Such a function is compiled for each width of vector, and the dynamic linker picks the widest that the processor has.
 * ThreadSanitizer would instrument that choice, which is made before it has started, and AddressSanitizer
 * would take minutes to compile three copies. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__) &&               \
	!defined(__SANITIZE_ADDRESS__)
#define HAVE_X86_VARIANTS 1
#if __GNUC__ >= 12 /* Only this name includes AVX-512's instructions for bytes. */
#define VECTORISED __attribute__((target_clones("arch=x86-64-v4", "avx2", "default")))
#else
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#endif
#else
#define HAVE_X86_VARIANTS 0
#define VECTORISED
#endif
