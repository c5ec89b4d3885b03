// What the loader asks before it trusts a library.
#include "vector.h"

// Of the sources that this was built from; see setup.py.
EXPORT uint32_t source_checksum(void) { return SOURCE_CHECKSUM; }

// Ask the portable library: any other may use instructions that the CPU lacks.
EXPORT bool cpu_runs(const char *variant) {
#ifdef __x86_64__
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                  __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
    if (!strcmp(variant, "avx2")) return avx2;
    if (!strcmp(variant, "avx512")) return avx512;
#if __GNUC__ >= 10 || __clang_major__ >= 10
    bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
    if (!strcmp(variant, "avx512vnni")) return vnni;
    if (!strcmp(variant, "avx512bf16")) return vnni && __builtin_cpu_supports("avx512bf16");
#endif
#endif
    return !strcmp(variant, "portable");
}
