// From 2.42, glibc declares rsqrt and rsqrtf, in a way that clashes with CUDA's before 13.2. With
// such a toolkit, read <math.h> first, with the two under other names. nvcc includes CUDA's headers
// ahead of any source, so cub.cmake gives this file to the host compiler.
#pragma once

#include <features.h>

#if defined(__CUDACC__) && __CUDACC_VER_MAJOR__ == 13 && __CUDACC_VER_MINOR__ < 2 && \
    __GLIBC_PREREQ(2, 42)
#define rsqrt(x) glibc_rsqrt(x)
#define rsqrtf(x) glibc_rsqrtf(x)
#include <math.h>
#undef rsqrt
#undef rsqrtf
#endif
