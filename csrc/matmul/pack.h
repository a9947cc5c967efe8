// Copies blocks of a matrix into the order in which tile.h reads them, and widens them to fp32 on the way.
#pragma once

#include "matmul/tile.h"

namespace {

// Lines of adjacent values, `stride` values apart: a matrix's rows, or its columns if it is transposed.
template <Format kFormat = Format::kFp32>
struct Lines {
  static constexpr int64_t kItemBytes = kFormat == Format::kFp32 ? 4 : 2;
  const char* data;
  int64_t stride_bytes;

  Lines(const void* data, int64_t stride, int64_t unit_bytes = kItemBytes)
      : data(static_cast<const char*>(data)), stride_bytes(stride * unit_bytes) {}
  OG_INLINE const char* address(int64_t line, int64_t i) const { return data + line * stride_bytes + i * kItemBytes; }
  OG_INLINE void prefetch(int64_t line, int64_t i) const { __builtin_prefetch(address(line, i)); }
  OG_INLINE Floats read(int64_t line, int64_t i) const { return load_as(kFormat, address(line, i), 0); }

  // Zeros stand in for what lies beyond the line's `length`.
  OG_INLINE Floats read(int64_t line, int64_t i, int64_t length) const {
    if (__builtin_expect(i + kLanes <= length, 1)) return read(line, i);
    return i < length ? Part{length - i}.read(Values{const_cast<char*>(address(line, i)), kFormat}) : Floats{};
  }
};

// Calls `pack` with the lines that begin at `data`, compiled for their format.
template <class Pack>
auto with_lines(Format format, const void* data, int64_t stride, const Pack& pack) {
  if (format == Format::kFp32) return pack(Lines<Format::kFp32>(data, stride));
  if (format == Format::kBf16) return pack(Lines<Format::kBf16>(data, stride));
  return pack(Lines<Format::kFp16>(data, stride));
}

// Two lines of bf16 as one, whose 32-bit values are pairs with a half from each.
struct ZippedLines {
  Lines<Format::kBf16> halves;

  OG_INLINE void prefetch(int64_t line, int64_t i) const {
    halves.prefetch(2 * line, i);
    halves.prefetch(2 * line + 1, i);
  }

  template <class... Place>
  OG_INLINE Floats read(int64_t line, Place... place) const {
    return (Floats)((Bits)halves.read(2 * line, place...) >> 16 | (Bits)halves.read(2 * line + 1, place...));
  }
};

// So many lines are read side by side: few enough for the hardware to prefetch, enough to write whole cache lines.
constexpr int64_t kLinesAtOnce = 8;

// A left operand from lines that are its rows. Takes count * round_up(depth, kLanes) values.
template <class From>
OG_APART Left pack_rows(const From from, int64_t count, int64_t depth, float* to) {
  const int64_t row = round_up(depth, kLanes);
  for (int64_t i = 0; i < count; ++i) {
    for (int64_t k = 0; k < depth; k += kLanes) {
      from.prefetch(i + kLinesAtOnce, k);
      store(to + i * row + k, from.read(i, k, depth));
    }
  }
  return Left::of_rows(to, row);
}

constexpr int64_t band_size(int64_t depth) { return round_up(kRows * depth + kLanes, 16); }

// A left operand from lines that are its columns. Takes divide_up(count, kRows) * band_size(depth) values.
template <class From>
OG_APART Left pack_bands(const From from, int64_t count, int64_t depth, float* to) {
  const int64_t band = band_size(depth);
  for (int64_t first = 0; first < depth; first += kLinesAtOnce) {
    const int64_t last = std::min(first + kLinesAtOnce, depth);
    float* start = to;
    for (int64_t i = 0; i < count; i += kRows, start += band) {
      for (int64_t k = first; k < last; ++k) {
        from.prefetch(k + kLinesAtOnce, i);
        // The lanes beyond kRows are overwritten by the next step.
        OG_UNROLL for (int64_t v = 0; v < kRows; v += kLanes) store(start + k * kRows + v, from.read(k, i + v, count));
      }
    }
  }
  return {to, 1, kRows, band};
}

// Panels, one after another and padded with zeros, from lines that are the right operand's rows.
template <class From>
OG_APART void pack_panels(const From from, int64_t count, int64_t depth, float* to) {
  for (int64_t first = 0; first < depth; first += kLinesAtOnce) {
    const int64_t last = std::min(first + kLinesAtOnce, depth);
    for (int64_t j = 0; j < count; j += kColumns) {
      for (int64_t k = first; k < last; ++k) {
        from.prefetch(k + kLinesAtOnce, j);
        float* step = to + j * depth + k * kColumns;
        OG_UNROLL for (int64_t v = 0; v < kColumns; v += kLanes) store(step + v, from.read(k, j + v, count));
      }
    }
  }
}

// The same from lines that are the right operand's columns.
template <class From>
OG_APART void pack_panels_transposed(const From from, int64_t count, int64_t depth, float* to) {
  for (int64_t j = 0; j < round_up(count, kColumns); j += kLanes) {
    float* lanes = to + j / kColumns * kColumns * depth + j % kColumns;
    int64_t k = 0;
    for (; j + kLanes <= count && k + kLanes <= depth; k += kLanes) {
      Floats square[kLanes];
      OG_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = from.read(j + i, k);
      transpose(square);
      OG_UNROLL for (int i = 0; i < kLanes; ++i) store(lanes + (k + i) * kColumns, square[i]);
    }
    for (; k < depth; k += kLanes) {
      Floats square[kLanes];
      for (int i = 0; i < kLanes; ++i) square[i] = j + i < count ? from.read(j + i, k, depth) : Floats{};
      transpose(square);
      for (int i = 0; i < kLanes && k + i < depth; ++i) store(lanes + (k + i) * kColumns, square[i]);
    }
  }
}

}  // namespace
