// out = beta * out + alpha * a @ b. Each task owns a rectangle of `out` and packs for itself, so threads never wait.
// A result's terms are added in an order that depends on the depth alone: threads do not change its bits.
#include "pack.h"

namespace {

// A band of `a` stays in the first cache while a block of b's panels streams past it from the second.
constexpr int64_t kDepth = 320, kPanelValues = 56 << 10, kPackedRows = 1032;
static_assert(4 * (kPanelValues + kPackedRows / kRows * band_size(kDepth)) <= og::kScratchBytes);

// Strides from row to row of `a`, or column to column of `b`, and along the depth. One of the two is 1.
struct Operand {
  int64_t format, across, step;
};

struct Product {
  float* out;
  const char *a, *b;
  int64_t rows, columns, depth, out_row;
  Operand left, right;
  int64_t threads;
};

// `count` rows of `a` or columns of `b`, over a part of the depth.
struct Block {
  Format format;
  const char* data;
  int64_t across, step, count, depth;

  Block(const char* start, const Operand& of, int64_t first, int64_t count, int64_t k, int64_t depth)
      : format(Format(of.format)), data(start + (first * of.across + k * of.step) * item_bytes(format)),
        across(of.across), step(of.step), count(count), depth(depth) {}

  bool lines_run_deep() const { return step == 1; }

  template <class Pack>
  auto pack(const Pack& pack) const {
    int64_t stride = lines_run_deep() ? across : step;
    if (format == Format::kFp32) return pack(Lines<Format::kFp32>(data, stride));
    if (format == Format::kBf16) return pack(Lines<Format::kBf16>(data, stride));
    return pack(Lines<Format::kFp16>(data, stride));
  }

  Left as_left(float* room) const {
    if (!lines_run_deep()) return pack([&](auto lines) { return pack_bands(lines, count, depth, room); });
    if (format == Format::kFp32) return Left::of_rows(reinterpret_cast<const float*>(data), across);
    return pack([&](auto lines) { return pack_rows(lines, count, depth, room); });
  }

  void as_panels(float* room) const {
    if (lines_run_deep()) pack([&](auto lines) { pack_panels_transposed(lines, count, depth, room); });
    else pack([&](auto lines) { pack_panels(lines, count, depth, room); });
  }
};

bool is_read_in_place(const Operand& left) { return Format(left.format) == Format::kFp32 && left.step == 1; }

// The size of the fewest equal parts of `count` that are multiples of `unit` and no larger than `most`.
int64_t even_part(int64_t count, int64_t most, int64_t unit) {
  return round_up(divide_up(count, divide_up(count, most / unit * unit)), unit);
}

void multiply_block(int64_t rows, int64_t columns, int64_t depth, const Left& left, const float* panels,
                    const Target& out) {
  for (int64_t i = 0; i < rows; i += kRows) {
    const int64_t height = std::min(kRows, rows - i);
    for (int64_t j = 0; j < columns; j += kColumns) {
      multiply_band(height, columns - j, depth, left.from_band(i / kRows), {panels + j * depth}, out.at(i, j));
    }
  }
}

struct Rectangle {
  int64_t top, rows, first, columns;
};

void multiply_rectangle(const Product& p, const Rectangle& r, float alpha, float beta, float* scratch) {
  const int64_t depth = even_part(p.depth, kDepth, 16), width = even_part(r.columns, kPanelValues / depth, kColumns);
  for (int64_t k = 0; k < p.depth; k += depth) {
    const int64_t steps = std::min(depth, p.depth - k);
    const Left left = Block(p.a, p.left, r.top, r.rows, k, steps).as_left(scratch + kPanelValues);
    const Target out{p.out + r.top * p.out_row + r.first, p.out_row, alpha, k ? 1 : beta};
    for (int64_t j = 0; j < r.columns; j += width) {
      const int64_t columns = std::min(width, r.columns - j);
      Block(p.b, p.right, r.first + j, columns, k, steps).as_panels(scratch);
      multiply_block(r.rows, columns, steps, left, scratch, out.at(0, j));
    }
  }
}

// How `out` is cut: few rectangles pack little twice, and many even out threads of unequal speed.
struct Grid {
  int64_t down = 1, across = 1;

  explicit Grid(const Product& p) {
    const int64_t bands = divide_up(p.rows, kRows), panels = divide_up(p.columns, kColumns);
    const int64_t least_down = is_read_in_place(p.left) ? 1 : divide_up(p.rows, kPackedRows);
    // Times in multiply-adds, for one step of the depth.
    const double pack_left = is_read_in_place(p.left) ? 2 : 12, pack_right = 12, straggling = p.threads > 1 ? 0.1 : 0;
    const int64_t most_tasks = 16 * p.threads;
    double best = kInf;
    for (int64_t d = least_down; d <= std::min(bands, least_down + most_tasks); ++d) {
      for (int64_t a = 1; a <= std::min(panels, divide_up(most_tasks, d)); ++a) {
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
