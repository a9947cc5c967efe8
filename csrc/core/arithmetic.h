// Arithmetic for the forward and backward pass. It fuses multiply-adds, so its bits depend on the instruction set.
#pragma once

#include <algorithm>
#include <limits>
#include <utility>

#include "core/table.h"

#define OG_UNROLL _Pragma("GCC unroll 16")
#define OG_APART __attribute__((noinline, unused))

namespace {

constexpr float kInf = std::numeric_limits<float>::infinity();

constexpr int64_t divide_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }
constexpr int64_t round_up(int64_t count, int64_t unit) { return divide_up(count, unit) * unit; }

// Subtracting zero changes no value, so it costs nothing; adding it would change -0.
OG_INLINE Floats spread(float value) { return value - Floats{}; }

// The first operand unless the second is greater, so a NaN in the second is passed over.
OG_INLINE Floats larger(Floats a, Floats b) { return b > a ? b : a; }

OG_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(OG_ISA_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(OG_ISA_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(OG_ISA_NEON)
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
  return a * b + c;
#endif
}

#if defined(OG_ISA_AVX512)
// Each lane of `a` and `b` holds two bf16 values, and both products are added to it. Needs og_supports("avx512_bf16").
OG_INLINE Floats multiply_add_pairs(Floats a, Floats b, Floats c) {
#ifdef OG_DOT_PAIRS
  return OG_DOT_PAIRS(a, b, c);
#else
  // The intrinsic would need a flag that lets the compiler use the extension anywhere.
  asm("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
#endif
}
#endif

OG_INLINE float sum_of(Floats x) {
  float lanes[kLanes];
  store(lanes, x);
  OG_UNROLL for (int half = kLanes / 2; half; half /= 2) {
    OG_UNROLL for (int i = 0; i < half; ++i) lanes[i] += lanes[i + half];
  }
  return lanes[0];
}

OG_INLINE float largest_of(Floats x) {
  float largest = x[0];
  OG_UNROLL for (int i = 1; i < kLanes; ++i) largest = std::max(largest, x[i]);
  return largest;
}

// Values in any format, which are widened when read and rounded when written.
struct Values {
  char* data;
  Format format;
  OG_INLINE Values operator+(int64_t count) const { return {data + count * item_bytes(format), format}; }
};

// Access to all of a vector, or to its first `count` lanes: each_vector hands its body one or the other.
struct Whole {
  OG_INLINE Floats read(const float* from, float = 0) const { return load<Floats>(from); }
  OG_INLINE Floats read(Values from) const { return load_as(from.format, from.data, 0); }
  OG_INLINE void write(float* to, Floats x) const { store(to, x); }
  OG_INLINE void write(Values to, Floats x) const { store_as(to.format, to.data, 0, x); }
};

struct Part {
  int64_t count;
  OG_APART Floats read(const float* from, float padding = 0) const {
    Floats x = spread(padding);
    std::memcpy(&x, from, 4 * count);
    return x;
  }
  OG_APART Floats read(Values from) const {
    char padded[sizeof(Floats)] = {};
    std::memcpy(padded, from.data, count * item_bytes(from.format));
    return load_as(from.format, padded, 0);
  }
  OG_APART void write(float* to, Floats x) const { std::memcpy(to, &x, 4 * count); }
  OG_APART void write(Values to, Floats x) const {
    char padded[sizeof(Floats)];
    store_as(to.format, padded, 0, x);
    std::memcpy(to.data, padded, count * item_bytes(to.format));
  }
};

// Calls body(i, lanes) for i = 0, kLanes, ... below `count`.
template <class Body>
OG_INLINE void each_vector(int64_t count, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, Whole{});
  if (i < count) body(i, Part{count - i});
}

template <class Array>
OG_INLINE float dot(Array a, Array b, int64_t count) {
  Floats sum = {}, other = {};
  each_vector(count, [&](int64_t i, auto lanes) {
    sum = multiply_add(lanes.read(a + i), lanes.read(b + i), std::exchange(other, sum));  // two chains, taken in turn
  });
  return sum_of(sum + other);
}

// exp(-69) is 1e-30. Below it results are zero, so that neither they nor their products are denormal, which is slow.
constexpr float kLeastExponent = -69;

// exp(x) * 2^kPower within about 2 ulp, for x < 88. It is 2^n * exp(r), where x = n log 2 + r.
template <int kPower = 0>
OG_INLINE Floats exponential(Floats x) {
  // Adding this rounds to an integer, and leaves the exponent field of 2^n in the lowest bits.
  constexpr float kRound = 0x1.8p23f + 127 + kPower;
  Floats n = multiply_add(x, spread(1.44269504f), spread(kRound));
  Floats power = (Floats)((Bits)n << 23);
  n -= kRound;
  // log 2 in two parts, the first so short that its product with n is exact.
  Floats r = multiply_add(n, spread(-0x1.62e4p-1f), x);
  r = multiply_add(n, spread(-0x1.7f7d1cp-20f), r);
  // A minimax fit of (exp(r) - 1) / r.
  Floats series = multiply_add(r, spread(0.00829030667f), spread(0.0418979749f));
  series = multiply_add(r, series, spread(0.166676372f));
  series = multiply_add(r, series, spread(0.499991506f));
  series = multiply_add(r, series, spread(0.999999702f));
  return (Floats)((Ints)multiply_add(r * power, series, power) & ~(x < kLeastExponent));
}

// exp(x) for any x.
OG_INLINE Floats exponential_or_infinity(Floats x) {
  return x > 88.7228317f ? spread(kInf) : exponential<-1>(x) * 2;
}

// Of two rows of a matrix, exchanges the upper row's odd runs of kRun lanes with the lower row's even ones.
template <int kRun, int... kLane>
OG_INLINE void exchange_runs(Floats& upper, Floats& lower, std::integer_sequence<int, kLane...>) {
  Floats a = upper, b = lower;
#ifdef __clang__
  upper = __builtin_shufflevector(a, b, (kLane & kRun ? kLanes + kLane - kRun : kLane)...);
  lower = __builtin_shufflevector(a, b, (kLane & kRun ? kLanes + kLane : kLane + kRun)...);
#else
  upper = __builtin_shuffle(a, b, Ints{(kLane & kRun ? kLanes + kLane - kRun : kLane)...});
  lower = __builtin_shuffle(a, b, Ints{(kLane & kRun ? kLanes + kLane : kLane + kRun)...});
#endif
}

template <int kRun = kLanes / 2>
OG_INLINE void transpose(Floats (&rows)[kLanes]) {
  OG_UNROLL for (int i = 0; i < kLanes; ++i) {
    if (!(i & kRun)) exchange_runs<kRun>(rows[i], rows[i | kRun], std::make_integer_sequence<int, kLanes>{});
  }
  if constexpr (kRun > 1) transpose<kRun / 2>(rows);
}

}  // namespace
