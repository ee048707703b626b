/* Stands in for the compiler's header, so that the AVX-512 and VNNI kernels run on any x86 processor through SIMDe. */
#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>
