// The calling convention of the list kernels: og_NAME(const Row* rows, int64_t count, double* values).
// A row is one tensor, or the tensors of one parameter. kernels/table.py builds and checks the rows.
#pragma once

#include <algorithm>
#include <vector>

#include "core/core.h"
#include "core/simd.h"

namespace {

enum class Format : uint8_t { kFp32, kBf16, kFp16 };

OG_INLINE int64_t item_bytes(Format format) { return format == Format::kFp32 ? 4 : 2; }

OG_INLINE Floats load_as(Format format, const char* base, int64_t i) {
  if (format == Format::kFp32) return load<Floats>(base + 4 * i);
  return format == Format::kBf16 ? load_bf16(base + 2 * i) : load_fp16(base + 2 * i);
}

OG_INLINE void store_as(Format format, char* base, int64_t i, Floats x) {
  if (format == Format::kFp32) return store(base + 4 * i, x);
  return format == Format::kBf16 ? store_bf16(base + 2 * i, x) : store_fp16(base + 2 * i, x);
}

// The value that x has after it is stored.
OG_INLINE Floats round_to(Format format, Floats x) {
  char stored[sizeof x];
  store_as(format, stored, 0, x);
  return load_as(format, stored, 0);
}

// The ragged end of an array, copied into zero padding, so that whole vectors touch nothing beyond the array.
template <int kCapacity>
class Tail {
 public:
  char* fill(char* array, int64_t item_bytes, int64_t begin, int64_t end, int64_t padded_numel) {
    if (!array) return nullptr;
    source_ = array + begin * item_bytes;
    bytes_ = (end - begin) * item_bytes;
    std::memset(copy_, 0, padded_numel * item_bytes);
    std::memcpy(copy_, source_, bytes_);
    return copy_;
  }

  void write_back() const {
    if (source_) std::memcpy(source_, copy_, bytes_);
  }

 private:
  alignas(64) char copy_[4 * kCapacity];
  char* source_ = nullptr;
  int64_t bytes_ = 0;
};

// Cuts rows into chunks for the threads. The cuts depend on a row's length alone, so sums over chunks are repeatable.
class Chunks {
 public:
  static constexpr int64_t kNumel = 1 << 16;

  template <class Row>
  Chunks(const Row* rows, int64_t count) : first_(count + 1) {
    for (int64_t row = 0; row < count; ++row) {
      first_[row + 1] = first_[row] + (rows[row].numel + kNumel - 1) / kNumel;
      numel_ += rows[row].numel;
    }
  }

  int64_t count() const { return first_.back(); }
  int64_t first_of(int64_t row) const { return first_[row]; }

  // Calls work(row, begin, end, chunk) for every chunk.
  template <class Row, class Work>
  void run(const Row* rows, const Work& work) const {
    auto task = [&](int64_t chunk) {
      int64_t row = std::upper_bound(first_.begin(), first_.end(), chunk) - first_.begin() - 1;
      int64_t begin = (chunk - first_[row]) * kNumel;
      work(rows[row], begin, std::min(begin + kNumel, rows[row].numel), chunk);
    };
    if (numel_ > kNumel / 2) return og::for_each_task(count(), task);
    for (int64_t chunk = 0; chunk < count(); ++chunk) task(chunk);  // less work than waking a thread
  }

 private:
  std::vector<int64_t> first_;
  int64_t numel_ = 0;
};

}  // namespace
