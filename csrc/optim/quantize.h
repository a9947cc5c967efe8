// Moments in 8 bits. kernels/quantize.py describes the format and is the same in operators.
#pragma once

#include "core/simd.h"

namespace {

constexpr int64_t kBlock = 256;
constexpr int kLevelShift = 20;  // a level is 2^20 in a float's bits: eight to each power of two
constexpr uint32_t kLaneStride = 0xC13FA9A9;

template <bool kSigned>
constexpr int32_t kLevels = kSigned ? 127 : 255;

template <bool kSigned>
OG_INLINE Floats decode(const char* codes, int32_t top) {
  Bits code = load_u8(codes);
  Ints level = (Ints)code & kLevels<kSigned>;
  Ints size = larger(top - ((kLevels<kSigned> - level) << kLevelShift), Ints{});
  Bits bits = (Bits)(level == 0 ? Ints{} : size);
  return (Floats)(kSigned ? bits | (code >> 7 << 31) : bits);
}

// Encodes the first numel values of a block, a multiple of kLanes, and returns the bits of its scale.
template <bool kSigned>
OG_INLINE int32_t encode(const float* values, int64_t numel, uint32_t seed, char* codes) {
  Ints tops = {};
  for (int64_t i = 0; i < numel; i += kLanes) {
    Ints size = magnitude_bits(load<Floats>(values + i));
    tops = larger(tops, size < kInfinity ? size : Ints{});
  }
  int32_t top = 0;
  Bits phase;
  for (int lane = 0; lane < kLanes; ++lane) {
    top = tops[lane] > top ? tops[lane] : top;
    phase[lane] = seed + lane * kLaneStride;
  }
  for (int64_t i = 0; i < numel; i += kLanes, phase += kLanes * kLaneStride) {
    Floats x = load<Floats>(values + i);
    Ints size = smaller(magnitude_bits(x), splat(top));
    Ints level = kLevels<kSigned> - ((top - size + (Ints)(phase >> (32 - kLevelShift))) >> kLevelShift);
    Bits code = (Bits)(size == 0 ? Ints{} : larger(level, splat(kSigned ? 0 : 1)));
    store_u8(codes + i, kSigned ? code | ((Bits)x >> 31 << 7) : code);
  }
  return top;
}

}  // namespace
