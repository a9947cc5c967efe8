// The integer step of an 8-bit product: each 32-bit lane multiplies four codes of a weight by four of an activation.
//
// All kinds of step give the same exact sums. x86 multiplies unsigned by signed bytes, so there a weight is packed with
// 128 added, and a sum starts at -128 times the sum of the activation's codes.
#pragma once

#include "core/arithmetic.h"

namespace {

typedef uint16_t Shorts __attribute__((vector_size(4 * kLanes)));
typedef int16_t SignedShorts __attribute__((vector_size(4 * kLanes)));

// For a CPU without a dot product. Each half of a lane adds two products a step, in 16 bits that may wrap around. The
// limits in blocks.h keep a pair from saturating, and a whole block's sum within 16 bits.
struct InHalves {
  static constexpr uint32_t kOffset = 0x80808080;

  // `low` and `high` are the sums of the activation's codes that meet each half.
  static OG_INLINE int32_t start(int32_t low, int32_t high) {
    return int32_t((uint32_t(-128 * low) & 0xFFFF) | uint32_t(-128 * high) << 16);
  }

  static OG_INLINE Ints add(Ints sum, Ints weights, Ints codes) {
#if defined(OG_ISA_AVX512)
    const Shorts pairs = (Shorts)_mm512_maddubs_epi16((__m512i)weights, (__m512i)codes);
#elif defined(OG_ISA_AVX2)
    const Shorts pairs = (Shorts)_mm256_maddubs_epi16((__m256i)weights, (__m256i)codes);
#else
    const Shorts even = (Shorts)((SignedShorts)((Shorts)codes << 8) >> 8), odd = (Shorts)((SignedShorts)codes >> 8);
    const Shorts pairs = ((Shorts)weights & 0xFF) * even + ((Shorts)weights >> 8) * odd;
#endif
    sum = (Ints)((Shorts)sum + pairs);
#if defined(OG_ISA_AVX2) || (defined(OG_ISA_AVX512) && defined(__AVX512F__))
    asm volatile("" : "+v"(sum));  // or the compiler adds in another order, for which it has too few registers
#endif
    return sum;
  }

  static OG_INLINE Ints total(Ints sum) {
#if defined(OG_ISA_AVX512)
    return (Ints)_mm512_madd_epi16((__m512i)sum, (__m512i)splat(0x10001));
#elif defined(OG_ISA_AVX2)
    return (Ints)_mm256_madd_epi16((__m256i)sum, (__m256i)splat(0x10001));
#else
    return ((Ints)((Bits)sum << 16) >> 16) + (sum >> 16);
#endif
  }
};

// For a CPU with og_supports("int8_dot"). The intrinsics would need a flag that lets the compiler use them anywhere.
#if defined(OG_ISA_AVX512)

struct Dot {
  static constexpr uint32_t kOffset = 0x80808080;
  static OG_INLINE int32_t start(int32_t low, int32_t high) { return -128 * (low + high); }
  static OG_INLINE Ints total(Ints sum) { return sum; }

  static OG_INLINE Ints add(Ints sum, Ints weights, Ints codes) {
#ifdef OG_DOT_BYTES
    return OG_DOT_BYTES(sum, weights, codes);
#else
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(codes));
    return sum;
#endif
  }
};

#elif defined(OG_ISA_NEON)

struct Dot {
  static constexpr uint32_t kOffset = 0;
  static OG_INLINE int32_t start(int32_t, int32_t) { return 0; }
  static OG_INLINE Ints total(Ints sum) { return sum; }

  static OG_INLINE Ints add(Ints sum, Ints weights, Ints codes) {
#ifdef __ARM_FEATURE_DOTPROD
    return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)codes);
#else
    asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(weights), "w"(codes));
    return sum;
#endif
  }
};

#else

using Dot = InHalves;

#endif

}  // namespace
