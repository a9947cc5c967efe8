// out = a @ b, or out += a @ b, where b is a weight in 8 bits or its transpose, with a scale for each of its rows.
// Each task rounds its rows of `a` and packs its columns of `b` for itself. A block's sum is exact, and blocks are added
// in their order, so a row's bits depend neither on the other rows nor on the threads.
#include "int8/blocks.h"

namespace {

constexpr int kRows = 6, kVectors = 2;
constexpr int64_t kColumns = kVectors * kLanes;
constexpr int64_t kMostDepth = 16 << 10;  // kernels/int8.py keeps to it
// Panels of about kCachedBytes stay in the second cache while the bands of `a` pass them.
constexpr int64_t kCachedBytes = 256 << 10, kPanelBytes = 512 << 10, kMostRows = 384;
constexpr int64_t kMostBlocks = (og::kScratchBytes - kPanelBytes) / sizeof(Block);
static_assert(kColumns * kMostDepth <= kPanelBytes && kRows * kMostDepth / kBlock <= kMostBlocks);

struct Product {
  char* out;
  const char* a;
  const int8_t* codes;
  const float* scales;
  int64_t rows, columns, depth;
  int64_t out_format, out_row, a_format, a_row, codes_row;
  int64_t transposed;  // whether the weight's rows are b's columns, as in a linear layer's forward pass
  int64_t adds, has_dot, threads;
};

// Up to `size` bytes of one of the weight's rows, followed by zeros.
template <int64_t kSize>
OG_INLINE const int8_t* padded(const int8_t* from, int64_t size, int8_t (&room)[kSize]) {
  if (__builtin_expect(size >= kSize, 1)) return from;
  std::memset(room, 0, kSize);
  if (size > 0) std::memcpy(room, from, size);
  return room;
}

// A panel has, for each step of four along the depth, the four codes of each of kColumns columns.
OG_APART void pack_transposed(const Product& p, int64_t first, int64_t steps, uint32_t offset, Bits* panel) {
  const int8_t* codes = p.codes;
  const int64_t row = p.codes_row, depth = p.depth, columns = p.columns;
  int8_t room[sizeof(Floats)];
  for (int v = 0; v < kVectors; ++v, first += kLanes) {
    for (int64_t step = 0; step < steps; step += kLanes) {
      Floats square[kLanes];
      OG_UNROLL for (int i = 0; i < kLanes; ++i) {
        if (first + i >= columns) square[i] = Floats{};
        else square[i] = load<Floats>(padded(codes + (first + i) * row + 4 * step, depth - 4 * step, room));
      }
      transpose(square);
      OG_UNROLL for (int i = 0; i < kLanes; ++i) {
        if (step + i < steps) panel[(step + i) * kVectors + v] = (Bits)square[i] ^ offset;
      }
    }
  }
}

// Packs `count` panels side by side, since a row of the weight runs across them.
OG_APART void pack_straight(const Product& p, int64_t first, int64_t count, int64_t steps, uint32_t offset, Bits* to) {
  const int8_t* codes = p.codes + first;
  const int64_t row = p.codes_row, depth = p.depth, columns = p.columns - first;
  int8_t room[kLanes];
  for (int64_t step = 0; step < steps; ++step) {
    // Past the end of the depth any row will do, since it meets zeros.
    const int8_t* lines[4];
    OG_UNROLL for (int i = 0; i < 4; ++i) lines[i] = codes + std::min(4 * step + i, depth - 1) * row;
    for (int64_t j = 0; j < count; ++j) {
      OG_UNROLL for (int i = 0; i < 4; ++i) __builtin_prefetch(lines[i] + 16 * row + j * kColumns);
      OG_UNROLL for (int v = 0; v < kVectors; ++v) {
        const int64_t at = j * kColumns + v * kLanes;
        Bits fours = {};
        OG_UNROLL for (int i = 0; i < 4; ++i) fours |= load_u8(padded(lines[i] + at, columns - at, room)) << 8 * i;
        to[(j * steps + step) * kVectors + v] = fours ^ offset;
      }
    }
  }
}

// Adds to `totals` the product of a panel with kHeight rows of a band, which has kRows blocks for each of `blocks`.
template <class Step, int kHeight>
OG_APART void multiply_tile(int64_t blocks, const Block* band, const Bits* panel, Floats (*__restrict totals)[kVectors]) {
  for (; blocks; --blocks, band += kRows) {
    Ints sums[kHeight][kVectors];
    OG_UNROLL for (int step = 0; step < kBlock / 4; ++step, panel += kVectors) {
      Ints weights[kVectors];
      OG_UNROLL for (int v = 0; v < kVectors; ++v) weights[v] = (Ints)panel[v];
      OG_UNROLL for (int i = 0; i < kHeight; ++i) {
        const Ints codes = splat(load<int32_t>(band[i].codes + 4 * step));
        OG_UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[i][v] = Step::add(step ? sums[i][v] : splat(band[i].start), weights[v], codes);
        }
        if (step < kBlock / 4 - 1) continue;
        const Floats scale = spread(band[i].scale);
        OG_UNROLL for (int v = 0; v < kVectors; ++v) {
          totals[i][v] = multiply_add(__builtin_convertvector(Step::total(sums[i][v]), Floats), scale, totals[i][v]);
        }
#if defined(OG_ISA_AVX2)
        asm volatile("" ::: "memory");  // no register is left for a total, and the compiler would store it twice
#endif
      }
    }
  }
}

// The results of one band, whose first row is `top`, and one panel, whose first column is `first`.
template <class Step>
OG_INLINE void multiply_band(const Product& p, int64_t top, int64_t first, const Block* band, const Bits* panel) {
  const int64_t rows = std::min<int64_t>(kRows, p.rows - top), columns = std::min(kColumns, p.columns - first);
  const int64_t blocks = divide_up(p.depth, kBlock), out_row = p.out_row;
  const Values out = Values{p.out, Format(p.out_format)} + (top * out_row + first);
  const float* scales = p.transposed ? p.scales + first : nullptr;
  const bool adds = p.adds;
  auto each_result = [&](auto body) __attribute__((always_inline)) {
    for (int64_t i = 0; i < rows; ++i) {
      each_vector(columns, [&](int64_t j, auto lanes) { body(out + (i * out_row + j), i, j, lanes); });
    }
  };

  Floats totals[kRows][kVectors];
  OG_UNROLL for (int i = 0; i < kRows; ++i) {
    OG_UNROLL for (int v = 0; v < kVectors; ++v) totals[i][v] = Floats{};
    __builtin_prefetch((out + (i * out_row + 2 * kColumns - 1)).data, 1);  // for the next panel
  }
  // Going on from `out` gives the same bits however a weight's rows are shared among calls.
  if (adds && !scales) {
    each_result([&](Values to, int64_t i, int64_t j, auto lanes) { totals[i][j / kLanes] = lanes.read(to); });
  }
  if (rows == kRows) multiply_tile<Step, kRows>(blocks, band, panel, totals);
  else for (int64_t i = 0; i < rows; ++i) multiply_tile<Step, 1>(blocks, band + i, panel, totals + i);
  each_result([&](Values to, int64_t i, int64_t j, auto lanes) {
    const Floats total = totals[i][j / kLanes];
    lanes.write(to, scales ? multiply_add(total, lanes.read(scales + j), adds ? lanes.read(to) : Floats{}) : total);
  });
}

// Bands and panels from `first` up to `end`.
struct Range {
  int64_t first, end;
  Range(int64_t count, int64_t part, int64_t parts) : first(count * part / parts), end(count * (part + 1) / parts) {}
};

template <class Step>
void multiply_rectangle(const Product& p, Range bands, Range panels, float* scratch) {
  const int64_t blocks = divide_up(p.depth, kBlock), steps = blocks * kBlock / 4;
  Bits* packed = reinterpret_cast<Bits*>(scratch);
  Block* rounded = reinterpret_cast<Block*>(scratch + kPanelBytes / 4);
  auto band = [&](int64_t index) { return rounded + (index - bands.first) * blocks * kRows; };

  const Format format = Format(p.a_format);
  const auto round = format == Format::kFp32   ? round_row<Step, Format::kFp32>
                     : format == Format::kBf16 ? round_row<Step, Format::kBf16>
                                               : round_row<Step, Format::kFp16>;
  const float* factors = p.transposed ? nullptr : p.scales;  // the weight's rows then lie along the depth
  for (int64_t i = bands.first * kRows; i < std::min(p.rows, bands.end * kRows); ++i) {
    round(p.a + i * p.a_row * item_bytes(format), factors, p.depth, band(i / kRows) + i % kRows, kRows);
  }

  const int64_t at_once = std::max<int64_t>(1, kCachedBytes / (4 * steps * kColumns));
  for (int64_t first = panels.first; first < panels.end; first += at_once) {
    const int64_t count = std::min(at_once, panels.end - first);
    auto panel = [&](int64_t j) { return packed + j * steps * kVectors; };
    if (!p.transposed) pack_straight(p, first * kColumns, count, steps, Step::kOffset, packed);
    else for (int64_t j = 0; j < count; ++j) pack_transposed(p, (first + j) * kColumns, steps, Step::kOffset, panel(j));
    for (int64_t i = bands.first; i < bands.end; ++i) {
      for (int64_t j = 0; j < count; ++j) multiply_band<Step>(p, i * kRows, (first + j) * kColumns, band(i), panel(j));
    }
  }
}

}  // namespace

OG_EXPORT int32_t OG_KERNEL(int8_product)(const Product* product, int64_t, const double*) {
  const Product p = *product;
  const int64_t bands = divide_up(p.rows, kRows), panels = divide_up(p.columns, kColumns);
  const int64_t most_bands = std::min(kMostRows, kMostBlocks / divide_up(p.depth, kBlock)) / kRows;
  const bool is_small = p.rows * p.columns * p.depth < 1 << 16;  // less work than waking a thread
  const int64_t threads = is_small ? 1 : p.threads;
  int64_t down = divide_up(bands, most_bands);
  if (down > threads) down = std::min(bands, round_up(down, threads));
  const int64_t across = threads == 1 ? 1 : std::min(panels, divide_up(2 * threads, down));
  const auto multiply = p.has_dot ? multiply_rectangle<Dot> : multiply_rectangle<InHalves>;
  return og::for_each_task_with_scratch(down * across, [&](int64_t task, float* scratch) {
    multiply(p, Range(bands, task / across, down), Range(panels, task % across, across), scratch);
  });
}
