/* Whether this processor has the instructions that this build of the kernels uses. */
#include <cpuid.h>

#define HAS __builtin_cpu_supports /* which also checks that the system saves the registers */

/* Unlike the rest of the library, this is compiled for any x86-64 processor, so it is always safe to call. */
__attribute__((target("arch=x86-64"))) int supported(void) {
    if (!(HAS("avx2") && HAS("fma") && HAS("bmi2"))) return 0;
#ifdef __AVX512F__
    if (!(HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl"))) return 0;
#endif
#ifdef __AVX512VNNI__
    if (!HAS("avx512vnni")) return 0;
#endif
#ifdef __AVXVNNI__
    unsigned eax, ebx, ecx, edx;
    __cpuid_count(7, 1, eax, ebx, ecx, edx); /* older compilers have no name for AVX-VNNI in HAS */
    if (!(eax >> 4 & 1)) return 0;
#endif
    return 1;
}
