// out = beta * out + alpha * a @ b. Each task owns a rectangle of `out` and packs for itself, so threads never wait.
// A result's terms are added in an order that depends on the depth alone: threads do not change its bits.
#include "matmul/pack.h"

namespace {

// A band of `a` stays in the first cache while a block of b's panels streams past it from the second.
constexpr int64_t kDepth = 320, kPanelValues = 56 << 10, kPackedRows = 1032;
static_assert(4 * (kPanelValues + kPackedRows / kRows * band_size(kDepth)) <= og::kScratchBytes);
// A 16-bit result is rounded once, so its sums wait in the scratch memory too, a smaller rectangle at a time.
constexpr int64_t kSumRows = 516, kSumColumns = 512, kSumRow = kSumColumns + 16;
constexpr int64_t kSumsAt = kPanelValues + kSumRows / kRows * band_size(kDepth);
static_assert(4 * (kSumsAt + kSumRows * kSumRow) <= og::kScratchBytes);

// Strides from row to row of `a`, or column to column of `b`, and along the depth. One of the two is 1.
struct Operand {
  int64_t format, across, step;
};

struct Product {
  char* out;
  const char *a, *b;
  int64_t rows, columns, depth, out_format, out_row;
  Operand left, right;
  int64_t paired, threads;  // `paired`: both operands are bf16, and the CPU multiplies those two at a time
};

// A part of the depth: `steps` values from `first` on, or as many pairs.
struct Reach {
  int64_t first, steps;
  bool paired;
};

// `count` rows of `a` or columns of `b`, over a part of the depth.
struct Block {
  Format format;
  const char* data;
  int64_t across, step, count, depth;
  bool paired;

  Block(const char* start, const Operand& of, int64_t first, int64_t count, const Reach& reach)
      : format(Format(of.format)), data(start + (first * of.across + reach.first * of.step) * item_bytes(format)),
        across(of.across), step(of.step), count(count), depth(reach.steps), paired(reach.paired) {}

  bool lines_run_deep() const { return step == 1; }

  template <class Pack>
  auto pack_lines(int64_t stride, const Pack& pack) const {
    if (paired) return pack(Lines<Format::kFp32>(data, stride, item_bytes(format)));
    return with_lines(format, data, stride, pack);
  }

  template <class Pack>
  auto pack_steps(const Pack& pack) const {
#if defined(OG_ISA_AVX512)
    if (paired) return pack(ZippedLines{{data, step}});
#endif
    return pack_lines(step, pack);
  }

  Left as_left(bool in_place, float* room) const {
    if (in_place) return Left::of_rows(reinterpret_cast<const float*>(data), across * item_bytes(format) / 4);
    if (!lines_run_deep()) return pack_steps([&](auto lines) { return pack_bands(lines, count, depth, room); });
    return pack_lines(across, [&](auto lines) { return pack_rows(lines, count, depth, room); });
  }

  void as_panels(float* room) const {
    if (lines_run_deep()) pack_lines(across, [&](auto lines) { pack_panels_transposed(lines, count, depth, room); });
    else pack_steps([&](auto lines) { pack_panels(lines, count, depth, room); });
  }
};

// Whether `a` needs no packing. In pairs it does where it is misaligned or its depth is odd.
bool is_read_in_place(const Product& p) {
  const bool whole_pairs = p.paired && (reinterpret_cast<uintptr_t>(p.a) / 2 | p.left.across | p.depth) % 2 == 0;
  return (Format(p.left.format) == Format::kFp32 || whole_pairs) && p.left.step == 1;
}

// The size of the fewest equal parts of `count` that are multiples of `unit` and no larger than `most`.
int64_t even_part(int64_t count, int64_t most, int64_t unit) {
  return round_up(divide_up(count, divide_up(count, most / unit * unit)), unit);
}

// The product of one band with all panels of a block.
template <class Step>
OG_APART void multiply_across(int64_t rows, int64_t columns, int64_t depth, const Left left, const float* panels,
                              const Target out) {
  int64_t j = 0;
  for (; rows == kRows && j + kColumns <= columns; j += kColumns) {
    prefetch_target(kRows, out.at(0, j));
    // The next band's rows are too short for the hardware to prefetch. Each panel asks for a part of them.
    for (int64_t k = 2 * j; left.step == 1 && k < std::min(2 * (j + kColumns), depth); k += 16) {
      OG_UNROLL for (int64_t i = 0; i < kRows; ++i) __builtin_prefetch(left.from_band(1).data + i * left.row + k, 0, 2);
    }
    multiply_tile<Step, kRows, kVectors>(depth, left, {panels + j * depth}, out.at(0, j));
  }
  for (; j < columns; j += kColumns) {
    multiply_band<Step>(rows, columns - j, depth, left, {panels + j * depth}, out.at(0, j));
  }
}

// to = beta * to + sums
void round_into(Values to, int64_t to_row, float beta, const Target& sums, int64_t rows, int64_t columns) {
  for (int64_t i = 0; i < rows; ++i) {
    const Values row = to + i * to_row;
    const float* from = sums.at(i, 0).data;
    each_vector(columns, [=](int64_t j, auto lanes) {
      const Floats sum = lanes.read(from + j);
      lanes.write(row + j, beta == 0 ? sum : multiply_add(lanes.read(row + j), spread(beta), sum));
    });
  }
}

struct Rectangle {
  int64_t top, rows, first, columns;
};

void multiply_rectangle(const Product& p, const Rectangle& r, float alpha, float beta, float* scratch) {
  const Values out = Values{p.out, Format(p.out_format)} + (r.top * p.out_row + r.first);
  const bool rounds = out.format != Format::kFp32;
  Target sums = rounds ? Target{scratch + kSumsAt, kSumRow, alpha, 0}
                       : Target{reinterpret_cast<float*>(out.data), p.out_row, alpha, beta};
  const int64_t most = even_part(divide_up(p.depth, 1 + p.paired), kDepth, 16);
  const int64_t width = even_part(r.columns, kPanelValues / most, kColumns);
  for (int64_t k = 0; k < p.depth; sums.beta = 1) {
    const bool paired = p.paired && p.depth - k > 1;
    const int64_t steps = std::min(most, (p.depth - k) / (1 + paired));
    const Reach reach{k, steps, paired};
    k += steps * (1 + paired);
    auto multiply = multiply_across<Single>;
#if defined(OG_ISA_AVX512)
    if (paired) multiply = multiply_across<Paired>;
#endif
    // Sums that are complete after one pass all use the same few lines of the cache.
    const bool fleeting = rounds && !reach.first && k == p.depth;
    const Left left = Block(p.a, p.left, r.top, r.rows, reach).as_left(is_read_in_place(p), scratch + kPanelValues);
    for (int64_t j = 0; j < r.columns; j += width) {
      const int64_t columns = std::min(width, r.columns - j);
      Block(p.b, p.right, r.first + j, columns, reach).as_panels(scratch);
      for (int64_t i = 0; i < r.rows; i += kRows) {
        const int64_t rows = std::min(kRows, r.rows - i);
        const Target band = fleeting ? sums : sums.at(i, j);
        multiply(rows, columns, steps, left.from_band(i / kRows), scratch, band);
        if (rounds && k == p.depth) round_into(out + (i * p.out_row + j), p.out_row, beta, band, rows, columns);
      }
    }
  }
}

// How `out` is cut: few rectangles pack little twice, and many even out threads of unequal speed.
struct Grid {
  int64_t down = 1, across = 1;

  explicit Grid(const Product& p) {
    const int64_t bands = divide_up(p.rows, kRows), panels = divide_up(p.columns, kColumns);
    const bool keeps_sums = Format(p.out_format) != Format::kFp32;
    const int64_t least_down = divide_up(p.rows, keeps_sums ? kSumRows : is_read_in_place(p) ? p.rows : kPackedRows);
    const int64_t least_across = keeps_sums ? divide_up(p.columns, kSumColumns) : 1;
    // Times in multiply-adds, for one step of the depth.
    const double pack_left = is_read_in_place(p) ? 2 : 12, pack_right = 12, straggling = p.threads > 1 ? 0.1 : 0;
    const int64_t most_tasks = 16 * p.threads;
    double best = kInf;
    for (int64_t d = least_down; d <= std::min(bands, least_down + most_tasks); ++d) {
      for (int64_t a = least_across; a <= std::min(panels, least_across - 1 + divide_up(most_tasks, d)); ++a) {
        double rows = divide_up(bands, d) * kRows, columns = divide_up(panels, a) * kColumns;
        double task = rows * columns + pack_left * rows + pack_right * columns;
        double time = task * (divide_up(d * a, p.threads) + straggling);
        if (time < best) best = time, down = d, across = a;
      }
    }
  }

  Rectangle rectangle(const Product& p, int64_t task) const {
    auto cut = [](int64_t count, int64_t unit, int64_t part, int64_t parts) {
      return std::min(count, divide_up(count, unit) * part / parts * unit);
    };
    const int64_t d = task / across, a = task % across;
    const int64_t top = cut(p.rows, kRows, d, down), first = cut(p.columns, kColumns, a, across);
    return {top, cut(p.rows, kRows, d + 1, down) - top, first, cut(p.columns, kColumns, a + 1, across) - first};
  }
};

}  // namespace

OG_EXPORT int32_t OG_KERNEL(addmm)(const Product* product, int64_t, const double* values) {
  const Grid grid(*product);
  return og::for_each_task_with_scratch(grid.down * grid.across, [&](int64_t task, float* scratch) {
    multiply_rectangle(*product, grid.rectangle(*product, task), values[0], values[1], scratch);
  });
}
