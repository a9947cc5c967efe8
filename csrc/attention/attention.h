// What attention's two passes share. Scores are held transposed, a row for each key and a lane for each query, so
// that softmax never sums across a vector, and keys and values are left operands, which need no transposing.
#pragma once

#include "matmul/pack.h"

namespace {

constexpr int64_t kWidest = 256, kKeys = 96;

// One head's tokens in any format, from some token on. Packing widens them to fp32.
struct Tokens {
  Values first;
  int64_t stride, width;

  Values at(int64_t token) const { return first + token * stride; }

  template <class Pack>
  auto pack(const Pack& pack) const { return with_lines(first.format, first.data, stride, pack); }

  Left as_rows(int64_t count, float* room) const {
    return pack([&](auto lines) { return pack_rows(lines, count, width, room); });
  }
  Left as_columns(int64_t count, float* room) const {
    return pack([&](auto lines) { return pack_bands(lines, width, count, room); });
  }
  // With a lane for each of the head's dimensions.
  void as_panels(int64_t count, float* room) const {
    pack([&](auto lines) { pack_panels(lines, width, count, room); });
  }
  // With a lane for each token.
  void as_panels_across(int64_t count, float* room) const {
    pack([&](auto lines) { pack_panels_transposed(lines, count, width, room); });
  }
};

// Of a (B, H, T) tensor, or of one with a fourth dimension whose stride is 1.
struct Strides {
  int64_t batch, head, token;

  template <class Array>
  Array at(Array data, int64_t b, int64_t h, int64_t t) const { return data + (b * batch + h * head + t * token); }
};

// What a panel of queries sees of a block of keys: nothing from `end` on, and a mask of zeros before `plain`.
struct Sight {
  int64_t plain, end;
};

// Where a panel of queries meets a block of keys.
struct Meeting {
  int64_t b, h, query, queries, key, keys;
};

struct Attention {
  char *q, *k, *v;  // in `format`, as are the result and its gradient
  const float* mask;
  const int64_t* ends;  // if given, for each key the first query that no longer sees it
  int64_t batches, heads, kv_heads, queries, keys, width, format, causal, threads;
  Strides of_q, of_k, of_v, of_mask, of_logsumexp;

  int64_t group() const { return heads / kv_heads; }
  Tokens tokens(char* data, const Strides& of, int64_t b, int64_t h, int64_t first) const {
    return {of.at(Values{data, Format(format)}, b, h, first), of.token, width};
  }
  // A result lies in memory as (B, T, H, D).
  Strides of_result(int64_t tokens, int64_t count) const { return {tokens * count * width, width, count * width}; }

  // How many keys the queries before `query_end` may see.
  int64_t keys_for(int64_t query_end) const { return causal ? std::min(keys, query_end) : keys; }

  Sight sight(const Meeting& m) const {
    int64_t end = causal ? std::clamp<int64_t>(m.query + m.queries - m.key, 0, m.keys) : m.keys;
    while (ends && end && ends[m.key + end - 1] <= m.query) --end;
    Sight sight{end, end};
    if (!mask || !end) return sight;
    int32_t seen[kKeys] = {}, changed[kKeys] = {};
    for (int64_t i = 0; i < (of_mask.token ? m.queries : 1); ++i) {
      const float* row = of_mask.at(mask, m.b, m.h, m.query + i) + m.key;
      for (int64_t j = 0; j < end; ++j) seen[j] |= row[j] != -kInf, changed[j] |= row[j] != 0;
    }
    while (sight.end && !seen[sight.end - 1]) --sight.end;
    for (sight.plain = 0; sight.plain < sight.end && !changed[sight.plain];) ++sight.plain;
    return sight;
  }

  // Adds the mask to a panel's scores, and makes them -inf for keys that lie in a query's future or have ended.
  void hide(const Meeting& m, const Sight& sight, float* scores, int64_t step) const {
    if (const int64_t count = sight.end - sight.plain) {
      alignas(64) float terms[kKeys * kColumns];
      const Lines<> rows(of_mask.at(mask, m.b, m.h, m.query) + m.key + sight.plain, of_mask.token);
      pack_panels_transposed(rows, m.queries, count, terms);
      for (int64_t j = 0; j < count; ++j) {
        OG_UNROLL for (int64_t i = 0; i < kColumns; i += kLanes) {
          float* at = scores + (sight.plain + j) * step + i;
          store(at, load<Floats>(at) + load<Floats>(terms + j * kColumns + i));
        }
      }
    }
    Ints lane = {};
    for (int i = 0; i < kLanes; ++i) lane[i] = i;
    for (int64_t j = 0; ends && j < sight.end; ++j) {
      const int64_t seeing = std::max<int64_t>(0, ends[m.key + j] - m.query);
      if (seeing >= m.queries) continue;
      OG_UNROLL for (int64_t i = 0; i < kColumns; i += kLanes) {
        float* at = scores + j * step + i;
        store(at, lane < int32_t(seeing - i) ? load<Floats>(at) : spread(-kInf));
      }
    }
    if (!causal) return;
    for (int64_t j = std::max<int64_t>(0, m.query + 1 - m.key); j < sight.end; ++j) {
      OG_UNROLL for (int64_t i = 0; i < kColumns; i += kLanes) {
        float* at = scores + j * step + i;
        store(at, lane < int32_t(m.key + j - m.query - i) ? spread(-kInf) : load<Floats>(at));
      }
    }
  }
};

// A tiny weight times a tiny gradient is often denormal, and Intel's CPUs take a hundred times longer over those.
// While this lives, the thread makes such results zero.
class FlushToZero {
#if defined(OG_ISA_AVX2) || defined(OG_ISA_AVX512)
 public:
  FlushToZero() { _mm_setcsr(before_ | _MM_FLUSH_ZERO_ON); }
  ~FlushToZero() { _mm_setcsr(before_); }

 private:
  const unsigned before_ = _mm_getcsr();
#endif
};

// Hands out a task's scratch memory in whole cache lines.
class Room {
 public:
  explicit Room(float* scratch) : next_(scratch) {}
  float* take(int64_t count) { return std::exchange(next_, next_ + round_up(count, 16)); }

 private:
  float* next_;
};

constexpr int64_t rows_size(int64_t width) { return kKeys * round_up(width, kLanes); }
constexpr int64_t bands_size(int64_t width) { return divide_up(width, kRows) * band_size(kKeys); }

// Writes the transpose of panels that are `width` deep to `count` rows; with `add`, adds it to them.
template <class Array>
void unpack_transposed(const float* panels, int64_t count, int64_t width, Array to, int64_t stride, bool add) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const float* from = panels + i / kColumns * kColumns * width + i % kColumns;
    each_vector(width, [&](int64_t d, auto lanes) {
      Floats square[kLanes];
      OG_UNROLL for (int r = 0; r < kLanes; ++r) square[r] = load<Floats>(from + std::min(d + r, width - 1) * kColumns);
      transpose(square);
      for (int r = 0; r < kLanes && i + r < count; ++r) {
        const Array at = to + ((i + r) * stride + d);
        lanes.write(at, add ? lanes.read(at) + square[r] : square[r]);
      }
    });
  }
}

}  // namespace
