#pragma once

/// Marks a function that both the CPU and CUDA kernels call.
#if defined(__CUDACC__)
#define SHARDSTEP_HOST_DEVICE __host__ __device__
#else
#define SHARDSTEP_HOST_DEVICE
#endif

/// Marks a function that runs inside a kernel's loop. It is inlined even at -O0, because the
/// linker keeps one copy of an inline function, and that could be the copy built for AVX-512.
#define SHARDSTEP_INLINE SHARDSTEP_HOST_DEVICE SHARDSTEP_DETAIL_CPU_INLINE
#define SHARDSTEP_DETAIL_CPU_INLINE inline __attribute__((always_inline))

/// Unrolls a short loop over registers, which GCC at -O2 would keep in memory.
#if defined(__CUDACC__)
#define SHARDSTEP_DETAIL_UNROLL
#else
#define SHARDSTEP_DETAIL_UNROLL _Pragma("GCC unroll 8")
#endif

/// Marks a definition in an `.ipp` file. A plain include pulls that file in, and the definition is
/// then inline. After `shardstep_add_kernels` it is compiled once instead; it is weak there, so
/// that a program may link several targets that each have it.
#if defined(SHARDSTEP_DETAIL_COMPILING_BODIES)
#define SHARDSTEP_DETAIL_BODY __attribute__((weak))
#else
#define SHARDSTEP_DETAIL_BODY inline
#endif
