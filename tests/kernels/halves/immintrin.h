// Stands in for the compiler's header: each AVX-512 intrinsic of csrc/ is its AVX2 twin on either half of the vector.
#pragma once

#include_next <immintrin.h>

#include <cstring>

namespace halves {

template <class Half, class Whole>
Half half(const Whole& whole, int which) {
  Half part = {};
  std::memcpy(&part, reinterpret_cast<const char*>(&whole) + which * sizeof whole / 2, sizeof whole / 2);
  return part;
}

template <class Whole, class Half>
Whole join(const Half& low, const Half& high) {
  const Half both[] = {low, high};
  Whole whole;
  static_assert(sizeof whole == sizeof both);
  std::memcpy(&whole, both, sizeof whole);
  return whole;
}

// Keeps the low bits of each lane, where AVX2's own instructions would saturate.
template <class Narrow, class Lane>
Narrow truncate(const __m512i& x) {
  typedef Lane Lanes __attribute__((vector_size(sizeof(Narrow))));
  return (Narrow) __builtin_convertvector((__v16si)x, Lanes);
}

// vdpbf16ps adds the product of the upper halves, then that of the lower ones.
template <class Floats>
Floats dot_pairs(const Floats& a, const Floats& b, const Floats& c) {
  const __v16su x = (__v16su)a, y = (__v16su)b;
  return c + (Floats)(x >> 16 << 16) * (Floats)(y >> 16 << 16) + (Floats)(x << 16) * (Floats)(y << 16);
}

// vpdpbusd adds the four products of a lane's unsigned bytes in `a` and its signed bytes in `b`, without saturating.
template <class Ints>
Ints dot_bytes(Ints sum, const Ints& a, const Ints& b) {
  for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 0xFF) * ((Ints)((__v16su)b << (24 - shift)) >> 24);
  return sum;
}

}  // namespace halves

#define ON_HALVES(Whole, Half, function, x) \
  halves::join<Whole>(function(halves::half<Half>(x, 0)), function(halves::half<Half>(x, 1)))
#define ON_BOTH_HALVES(function, x, y)                                                  \
  halves::join<__m512i>(function(halves::half<__m256i>(x, 0), halves::half<__m256i>(y, 0)), \
                        function(halves::half<__m256i>(x, 1), halves::half<__m256i>(y, 1)))
#define FMADD_HALF(a, b, c, i) \
  _mm256_fmadd_ps(halves::half<__m256>(a, i), halves::half<__m256>(b, i), halves::half<__m256>(c, i))
#define CVTPS_HALF(x, rounding, i) _mm256_cvtps_ph(halves::half<__m256>(x, i), rounding)

#define OG_DOT_PAIRS halves::dot_pairs
#define OG_DOT_BYTES halves::dot_bytes
#define _mm512_maddubs_epi16(x, y) ON_BOTH_HALVES(_mm256_maddubs_epi16, x, y)
#define _mm512_madd_epi16(x, y) ON_BOTH_HALVES(_mm256_madd_epi16, x, y)
#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(x, rounding) halves::join<__m256i>(CVTPS_HALF(x, rounding, 0), CVTPS_HALF(x, rounding, 1))
#define _mm512_fmadd_ps(a, b, c) halves::join<__m512>(FMADD_HALF(a, b, c, 0), FMADD_HALF(a, b, c, 1))
#define _mm512_sqrt_ps(x) ON_HALVES(__m512, __m256, _mm256_sqrt_ps, x)
#define _mm512_cvtph_ps(x) ON_HALVES(__m512, __m128i, _mm256_cvtph_ps, x)
#define _mm512_cvtepu8_epi32(x) ON_HALVES(__m512i, __m128i, _mm256_cvtepu8_epi32, x)
#define _mm512_cvtepu16_epi32(x) ON_HALVES(__m512i, __m128i, _mm256_cvtepu16_epi32, x)
#define _mm512_cvtepi32_epi8(x) halves::truncate<__m128i, char>(x)
#define _mm512_cvtepi32_epi16(x) halves::truncate<__m256i, short>(x)
