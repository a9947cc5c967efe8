// Passes over gradients alone: the sum of squares, and division by a loss scale.
#include "core/table.h"

namespace {

struct Row {
  int64_t numel;
  Format format;
  char* data;
};
static_assert(sizeof(Row) == 3 * 8);

// Every instruction set keeps the same 64 running sums and adds them in the same order.
constexpr int kSums = 64;
// So many squares are added in fp32 before their sum moves to fp64.
constexpr int64_t kRun = 32 * kSums;

template <Format kFormat, bool kScaled>
OG_INLINE float sum_run(const char* data, int64_t numel, float factor) {
  Floats sums[kSums / kLanes] = {};
  for (int64_t i = 0; i < numel; i += kSums) {
    for (int line = 0; line < kSums * item_bytes(kFormat); line += 64)
      __builtin_prefetch(data + i * item_bytes(kFormat) + line + 4096);
    for (int j = 0; j < kSums / kLanes; ++j) {
      Floats x = load_as(kFormat, data, i + j * kLanes);
      if (kScaled) x *= factor;
      sums[j] += x * x;
    }
  }
  for (int half = kSums / kLanes / 2; half; half /= 2)
    for (int j = 0; j < half; ++j) sums[j] += sums[j + half];
  Floats lanes = sums[0];
  for (int half = kLanes / 2; half; half /= 2)
    for (int j = 0; j < half; ++j) lanes[j] += lanes[j + half];
  return lanes[0];
}

// Squares leave the range of fp32 long before their roots do; such a run is still in cache and is summed again, scaled.
template <Format kFormat>
double sum_run_safely(const char* data, int64_t numel) {
  float sum = sum_run<kFormat, false>(data, numel, 1);
  if (sum > 0x1p126f) return 0x1p144 * sum_run<kFormat, true>(data, numel, 0x1p-72f);
  if (sum < 0x1p-80f) return 0x1p-180 * sum_run<kFormat, true>(data, numel, 0x1p90f);
  return sum;
}

template <Format kFormat>
double sum_chunk(char* data, int64_t begin, int64_t end) {
  int64_t whole = end - (end - begin) % kSums;
  double sum = 0;
  for (int64_t i = begin; i < whole; i += kRun)
    sum += sum_run_safely<kFormat>(data + i * item_bytes(kFormat), std::min(kRun, whole - i));
  if (whole == end) return sum;
  Tail<kSums> tail;
  return sum + sum_run_safely<kFormat>(tail.fill(data, item_bytes(kFormat), whole, end, kSums), kSums);
}

// Returns whether every stored quotient is finite.
bool divide(Format format, char* data, int64_t begin, int64_t end, float divisor) {
  Ints largest = {};
  for (int64_t i = begin; i < end; i += kLanes) {
    store_as(format, data, i, load_as(format, data, i) / divisor);
    largest = larger(largest, magnitude_bits(load_as(format, data, i)));
  }
  for (int lane = 0; lane < kLanes; ++lane)
    if (largest[lane] >= kInfinity) return false;
  return true;
}

}  // namespace

// values: receives one sum for each row.
OG_EXPORT void OG_KERNEL(sum_squares)(const Row* rows, int64_t count, double* values) {
  Chunks chunks(rows, count);
  std::vector<double> sums(chunks.count());
  chunks.run(rows, [&](const Row& row, int64_t begin, int64_t end, int64_t chunk) {
    sums[chunk] = row.format == Format::kFp32   ? sum_chunk<Format::kFp32>(row.data, begin, end)
                  : row.format == Format::kBf16 ? sum_chunk<Format::kBf16>(row.data, begin, end)
                                                : sum_chunk<Format::kFp16>(row.data, begin, end);
  });
  for (int64_t row = 0; row < count; ++row) {
    values[row] = 0;
    for (int64_t chunk = chunks.first_of(row); chunk < chunks.first_of(row + 1); ++chunk) values[row] += sums[chunk];
  }
}

// values: holds the divisor, and receives 1 after it if any result is not finite, else 0.
OG_EXPORT void OG_KERNEL(unscale)(const Row* rows, int64_t count, double* values) {
  const float divisor = values[0];
  std::atomic<bool> overflow{false};
  Chunks(rows, count).run(rows, [&](const Row& row, int64_t begin, int64_t end, int64_t) {
    int64_t whole = end - (end - begin) % kLanes;
    bool finite = divide(row.format, row.data, begin, whole, divisor);
    if (whole < end) {
      Tail<kLanes> tail;
      finite &= divide(row.format, tail.fill(row.data, item_bytes(row.format), whole, end, kLanes), 0, kLanes, divisor);
      tail.write_back();
    }
    if (!finite) overflow.store(true, std::memory_order_relaxed);
  });
  values[1] = overflow;
}
