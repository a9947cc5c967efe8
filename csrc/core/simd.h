// Vectors of kLanes floats or integers for the instruction set being compiled, and their conversions from and to memory.
// Arithmetic, comparisons and ?: come from the compiler's vector extensions; only what those do badly is in intrinsics.
// No address needs to be aligned.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(OG_ISA_AVX2) || defined(OG_ISA_AVX512)
// GCC 12 mistakes the "undefined" vectors inside its own intrinsics for uninitialised ones.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(OG_ISA_NEON)
#include <arm_neon.h>
#endif

#define OG_INLINE inline __attribute__((always_inline))

// Unnamed, because each instruction set has its own definitions of these names.
namespace {

#if defined(OG_ISA_AVX512)
constexpr int kLanes = 16;
#elif defined(OG_ISA_AVX2)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));

constexpr int32_t kMagnitude = 0x7FFFFFFF;
constexpr int32_t kInfinity = 0x7F800000;

template <class Vector>
OG_INLINE Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
OG_INLINE void store(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

OG_INLINE Ints splat(int32_t value) { return Ints{} + value; }
OG_INLINE Ints larger(Ints a, Ints b) { return a > b ? a : b; }
OG_INLINE Ints smaller(Ints a, Ints b) { return a < b ? a : b; }
OG_INLINE Ints magnitude_bits(Floats x) { return (Ints)x & kMagnitude; }

// load_u8 and load_u16 extend with zeros; store_u8 and store_u16 take lanes that already fit.
#if defined(OG_ISA_AVX512)

OG_INLINE Floats square_root(Floats x) { return _mm512_sqrt_ps(x); }
OG_INLINE Bits load_u8(const void* from) { return (Bits)_mm512_cvtepu8_epi32(load<__m128i>(from)); }
OG_INLINE Bits load_u16(const void* from) { return (Bits)_mm512_cvtepu16_epi32(load<__m256i>(from)); }
OG_INLINE Floats load_fp16(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
OG_INLINE void store_u8(void* to, Bits x) { store(to, _mm512_cvtepi32_epi8((__m512i)x)); }
OG_INLINE void store_u16(void* to, Bits x) { store(to, _mm512_cvtepi32_epi16((__m512i)x)); }
OG_INLINE void store_fp16(void* to, Floats x) { store(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

#elif defined(OG_ISA_AVX2)

OG_INLINE __m128i pack_u16(Bits x) {
  return _mm_packus_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
}
OG_INLINE Floats square_root(Floats x) { return _mm256_sqrt_ps(x); }
OG_INLINE Bits load_u8(const void* from) { return (Bits)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))); }
OG_INLINE Bits load_u16(const void* from) { return (Bits)_mm256_cvtepu16_epi32(load<__m128i>(from)); }
OG_INLINE Floats load_fp16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
OG_INLINE void store_u8(void* to, Bits x) { store(to, _mm_cvtsi128_si64(_mm_packus_epi16(pack_u16(x), __m128i{}))); }
OG_INLINE void store_u16(void* to, Bits x) { store(to, pack_u16(x)); }
OG_INLINE void store_fp16(void* to, Floats x) { store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

#elif defined(OG_ISA_NEON)

OG_INLINE Floats square_root(Floats x) { return (Floats)vsqrtq_f32((float32x4_t)x); }
OG_INLINE Bits load_u8(const void* from) {
  return (Bits)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(from)))));
}
OG_INLINE Bits load_u16(const void* from) { return (Bits)vmovl_u16(load<uint16x4_t>(from)); }
OG_INLINE Floats load_fp16(const void* from) { return (Floats)vcvt_f32_f16(load<float16x4_t>(from)); }
OG_INLINE void store_u8(void* to, Bits x) {
  uint16x4_t halves = vmovn_u32((uint32x4_t)x);
  store(to, vget_lane_u32(vreinterpret_u32_u8(vmovn_u16(vcombine_u16(halves, halves))), 0));
}
OG_INLINE void store_u16(void* to, Bits x) { store(to, vmovn_u32((uint32x4_t)x)); }
OG_INLINE void store_fp16(void* to, Floats x) { store(to, vcvt_f16_f32((float32x4_t)x)); }

#else

typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

OG_INLINE Floats square_root(Floats x) {
  return Floats{__builtin_sqrtf(x[0]), __builtin_sqrtf(x[1]), __builtin_sqrtf(x[2]), __builtin_sqrtf(x[3])};
}
OG_INLINE Bits load_u8(const void* from) { return __builtin_convertvector(load<Bytes>(from), Bits); }
OG_INLINE Bits load_u16(const void* from) { return __builtin_convertvector(load<Halves>(from), Bits); }
OG_INLINE void store_u8(void* to, Bits x) { store(to, __builtin_convertvector(x, Bytes)); }
OG_INLINE void store_u16(void* to, Bits x) { store(to, __builtin_convertvector(x, Halves)); }

constexpr int32_t kFp16Rebias = (127 - 15) << 23;

OG_INLINE Floats load_fp16(const void* from) {
  Bits half = load_u16(from);
  Ints size = (Ints)half & 0x7FFF;
  Ints subnormal = (Ints)(__builtin_convertvector(size, Floats) * 0x1p-24f);
  Ints wide = size < 0x0400 ? subnormal : size < 0x7C00 ? (size << 13) + kFp16Rebias : (size << 13) | kInfinity;
  return (Floats)((Bits)wide | (half >> 15 << 31));
}

OG_INLINE void store_fp16(void* to, Floats x) {
  Ints size = magnitude_bits(x);
  // Between 0.5 and 1, floats are 2^-24 apart, as fp16 subnormals are: the addition does the rounding.
  Ints subnormal = (Ints)((Floats)size + 0.5f) - 0x3F000000;
  Ints normal = smaller((size - kFp16Rebias + 0xFFF + ((size >> 13) & 1)) >> 13, splat(0x7C00));
  Ints half = size > kInfinity ? splat(0x7E00) : size < 0x38800000 ? subnormal : normal;
  store_u16(to, (Bits)half | ((Bits)x >> 31 << 15));
}

#endif

OG_INLINE Floats load_bf16(const void* from) { return (Floats)(load_u16(from) << 16); }

// Rounding a NaN's bits could carry into the sign, so it becomes the one that needs no rounding.
OG_INLINE Bits bits_for_rounding(Floats x) { return (Bits)(x == x ? (Ints)x : splat(0x7FC00000)); }

OG_INLINE void store_bf16(void* to, Floats x) {
  Bits bits = bits_for_rounding(x);
  store_u16(to, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

}  // namespace
