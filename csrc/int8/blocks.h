// Rounds an activation to 8 bits, with one scale for each 32 values, so that an outlier coarsens only its own block.
// Every instruction set gives the same codes.
#pragma once

#include "int8/dots.h"

namespace {

constexpr int64_t kBlock = 32;

// The scale is the least that keeps two sums of magnitudes within these, before rounding adds up to a half to each.
// Two neighbours then come to 128 at most, and 128 * 255 fits in 16 bits.
constexpr float kMostInPair = 127;
// Every other pair of a block, 16 values, comes to 258 at most, and 258 * 127 fits in 16 bits.
constexpr float kMostInHalf = 250;

struct Block {
  int8_t codes[kBlock];
  int32_t start;  // of each sum
  float scale;
};

typedef float FourFloats __attribute__((vector_size(16)));
typedef uint32_t FourBits __attribute__((vector_size(16)));
typedef uint64_t Pairs __attribute__((vector_size(4 * kLanes)));

// Combines one half of the values with the other until four are left. The order is the same for any width of vector.
template <class Four, class Vector, int kCount, class Combine>
OG_INLINE Four fold(const Vector (&vectors)[kCount], Combine combine) {
  if constexpr (kCount > 1) {
    Vector half[kCount / 2];
    OG_UNROLL for (int i = 0; i < kCount / 2; ++i) half[i] = combine(vectors[i], vectors[i + kCount / 2]);
    return fold<Four>(half, combine);
  } else if constexpr (sizeof(Vector) > sizeof(Four)) {
    Four parts[sizeof(Vector) / sizeof(Four)];
    std::memcpy(parts, vectors, sizeof parts);
    return fold<Four>(parts, combine);
  } else {
    return vectors[0];
  }
}

// `read(i)` gives the vector that starts at the block's value i. A value that is not finite makes the scale so.
template <class Step, class Read>
OG_INLINE void round_block(Block& block, const Read& read) {
  constexpr int kCount = kBlock / kLanes;
  const auto sum = [](auto a, auto b) { return a + b; };
  Floats values[kCount], pairs[kCount];  // the even lanes of `pairs` count
  OG_UNROLL for (int v = 0; v < kCount; ++v) {
    values[v] = read(v * kLanes);
    const Ints size = magnitude_bits(values[v]);
    pairs[v] = (Floats)size + (Floats)((Pairs)size >> 32);
  }
  const FourFloats largest = fold<FourFloats>(pairs, [](auto a, auto b) { return a > b ? a : b; });
  const FourFloats halves = fold<FourFloats>(pairs, sum);
  const float for_pairs = std::max(largest[0], largest[2]) * (1 / kMostInPair);
  const float for_halves = std::max(halves[0], halves[2]) * (1 / kMostInHalf);
  const float scale = std::max(std::max(for_pairs, for_halves), std::numeric_limits<float>::min());
  block.scale = scale + 0 * (halves[0] + halves[2]);  // a maximum may pass over a NaN

  // Adding this rounds to an integer, which is left in the lowest bits.
  const Floats rounder = spread(0x1.8p23f), factor = spread(1 / scale);
  Bits codes[kCount];
  OG_UNROLL for (int v = 0; v < kCount; ++v) {
    codes[v] = (Bits)(values[v] * factor + rounder) - (Bits)rounder;
    store_u8(block.codes + v * kLanes, codes[v] & 0xFF);
  }
  const FourBits sums = fold<FourBits>(codes, sum);
  block.start = Step::start(int16_t(sums[0] + sums[1]), int16_t(sums[2] + sums[3]));
}

// Rounds `depth` values, each times its factor if there are `factors`, into every `stride`th block from `to` on.
template <class Step, Format kFormat>
OG_APART void round_row(const char* row, const float* factors, int64_t depth, Block* to, int64_t stride) {
  int64_t k = 0;
  for (; k + kBlock <= depth; k += kBlock, to += stride) {
    round_block<Step>(*to, [=](int64_t i) {
      const Floats values = load_as(kFormat, row, k + i);
      return factors ? values * load<Floats>(factors + k + i) : values;
    });
  }
  if (k == depth) return;
  float rest[kBlock] = {};
  each_vector(depth - k, [&](int64_t i, auto lanes) {
    const Floats values = lanes.read(Values{const_cast<char*>(row), kFormat} + (k + i));
    store(rest + i, factors ? values * lanes.read(factors + k + i) : values);
  });
  round_block<Step>(*to, [&](int64_t i) { return load<Floats>(rest + i); });
}

}  // namespace
