// The inner loop of every matrix product: kRows x kColumns results that stay in registers.
#pragma once

#include "core/arithmetic.h"

namespace {

// 12 of 16 registers hold results, or 24 of 32.
#if defined(OG_ISA_AVX512) || defined(OG_ISA_NEON)
constexpr int kVectors = 4;
#else
constexpr int kVectors = 2;
#endif
constexpr int64_t kRows = 6, kColumns = kVectors * kLanes;

// A left operand. Its values are read one by one, so any strides will do: from row to row, along the depth, and from
// one band of kRows rows to the next.
struct Left {
  const float* data;
  int64_t row, step, band;

  static Left of_rows(const float* data, int64_t row) { return {data, row, 1, kRows * row}; }
  Left from_band(int64_t index) const { return {data + index * band, row, step, band}; }
};

// A right operand: kColumns adjacent values at each step of the depth.
struct Panel {
  const float* data;
  int64_t step = kColumns;
};

// Where a product goes: data = beta * data + alpha * product. With beta = 0, data is not read.
struct Target {
  float* data;
  int64_t row;
  float alpha = 1, beta = 0;

  Target at(int64_t i, int64_t j) const { return {data + i * row + j, row, alpha, beta}; }
};

// What a step of the depth adds to a sum: one product of fp32 values, or two of bf16 values that share their 32 bits.
struct Single {
  static OG_INLINE Floats add(Floats a, Floats b, Floats sum) { return multiply_add(a, b, sum); }
};
#if defined(OG_ISA_AVX512)
struct Paired {
  static OG_INLINE Floats add(Floats a, Floats b, Floats sum) { return multiply_add_pairs(a, b, sum); }
};
#endif

// The first kWidth vectors of kHeight rows.
template <class Step, int kHeight, int kWidth>
OG_INLINE void multiply_tile(int64_t depth, const Left& left, const Panel& right, const Target& out) {
  Floats sums[kHeight][kWidth];
  OG_UNROLL for (int i = 0; i < kHeight; ++i) {
    OG_UNROLL for (int v = 0; v < kWidth; ++v) sums[i][v] = Floats{};
  }
  const float *a = left.data, *b = right.data;
  const int64_t a_row = left.row, a_step = left.step, b_step = right.step;
  auto step = [&]() __attribute__((always_inline)) {
    Floats across[kWidth];
    OG_UNROLL for (int v = 0; v < kWidth; ++v) across[v] = load<Floats>(b + v * kLanes);
    OG_UNROLL for (int i = 0; i < kHeight; ++i) {
      Floats factor = spread(a[i * a_row]);
      OG_UNROLL for (int v = 0; v < kWidth; ++v) sums[i][v] = Step::add(factor, across[v], sums[i][v]);
    }
    a += a_step, b += b_step;
  };
  // Only the shortest of the full steps is short enough for the loop's own instructions to count.
  if constexpr (kHeight == kRows && kWidth <= 2) {
    _Pragma("GCC unroll 4") for (int64_t k = 0; k < depth; ++k) step();
  } else {
    for (int64_t k = 0; k < depth; ++k) step();
  }
  auto finish = [&, c = out.data, row = out.row](auto result) __attribute__((always_inline)) {
    OG_UNROLL for (int i = 0; i < kHeight; ++i) {
      OG_UNROLL for (int v = 0; v < kWidth; ++v) {
        float* to = c + i * row + v * kLanes;
        store(to, result(sums[i][v], to));
      }
    }
  };
  const Floats alpha = spread(out.alpha), beta = spread(out.beta);
  if (out.beta == 0) finish([=](Floats sum, float*) { return sum * alpha; });
  else if (out.beta == 1) finish([=](Floats sum, float* to) { return multiply_add(sum, alpha, load<Floats>(to)); });
  else finish([=](Floats sum, float* to) { return multiply_add(sum, alpha, load<Floats>(to) * beta); });
}

// The product of `rows` rows with one panel.
template <class Step = Single, int kWidth = kVectors>
OG_APART void multiply_panel(int64_t rows, int64_t depth, const Left& bands, const Panel& right, const Target& target) {
  Left left = bands;
  Target out = target;
  for (; rows >= kRows; rows -= kRows, left = left.from_band(1), out = out.at(kRows, 0)) {
    multiply_tile<Step, kRows, kWidth>(depth, left, right, out);
  }
  static_assert(kRows == 6);
  switch (rows) {
    case 1: return multiply_tile<Step, 1, kWidth>(depth, left, right, out);
    case 2: return multiply_tile<Step, 2, kWidth>(depth, left, right, out);
    case 3: return multiply_tile<Step, 3, kWidth>(depth, left, right, out);
    case 4: return multiply_tile<Step, 4, kWidth>(depth, left, right, out);
    case 5: return multiply_tile<Step, 5, kWidth>(depth, left, right, out);
  }
}

// The product of one band with a panel's first `columns`, on as few vectors as hold them. An adapter has only a few.
template <class Step, int kWidth = kVectors>
OG_INLINE void multiply_narrow(int64_t rows, int64_t columns, int64_t depth, const Left& left, const Panel& right,
                               const Target& out) {
  if constexpr (kWidth > 1) {
    const bool fits_fewer = columns <= (kWidth - 1) * kLanes;
    if (fits_fewer) return multiply_narrow<Step, kWidth - 1>(rows, columns, depth, left, right, out);
  }
  if (columns == kWidth * kLanes) return multiply_panel<Step, kWidth>(rows, depth, left, right, out);
  alignas(64) float room[kRows][kWidth * kLanes] = {};
  for (int64_t i = 0; i < rows && out.beta != 0; ++i) std::memcpy(room[i], out.at(i, 0).data, 4 * columns);
  multiply_panel<Step, kWidth>(rows, depth, left, right, {room[0], kWidth * kLanes, out.alpha, out.beta});
  for (int64_t i = 0; i < rows; ++i) std::memcpy(out.at(i, 0).data, room[i], 4 * columns);
}

// A tile's target is seldom in the cache, and is not needed until the last step.
OG_INLINE void prefetch_target(int64_t rows, const Target& out) {
  for (int64_t i = 0; i < rows; ++i) {
    OG_UNROLL for (int64_t j = 0; j < kColumns; j += 16) __builtin_prefetch(out.at(i, kColumns - 1 - j).data, 1);
  }
}

// The product of one band with a panel, of which the target has room for the first `columns` only.
template <class Step = Single>
OG_INLINE void multiply_band(int64_t rows, int64_t columns, int64_t depth, const Left& left, const Panel& right,
                             const Target& out) {
  prefetch_target(rows, out);
  if (columns >= kColumns) multiply_panel<Step>(rows, depth, left, right, out);
  else multiply_narrow<Step>(rows, columns, depth, left, right, out);
}

}  // namespace
