// One pass that scales the gradient, advances the moments and writes the weight. kernels/rules.py is the same in operators.
#include "optim/quantize.h"
#include "optim/weights.h"

namespace {

enum class Rule : uint8_t { kSgd, kMomentum, kAdagrad, kAdam, kAmsgrad };

constexpr int kMaxMoments = 3;
constexpr int moment_count(Rule rule) {
  return rule == Rule::kSgd ? 0 : rule == Rule::kAdam ? 2 : rule == Rule::kAmsgrad ? 3 : 1;
}
// Only the first moment can be negative.
constexpr bool starts_signed(Rule rule) { return rule != Rule::kAdagrad; }
constexpr uint32_t kMomentStride = 0x5BD1E995;

struct Row {
  int64_t numel;
  Format format;
  Master kind;
  Format grad_format;
  Rule rule : 4;
  bool quantized : 1;
  int32_t coefficients;
  char* grad;
  char* param;
  char* master;  // for Master::kStochastic, which has none, the noise instead
  char* moments[kMaxMoments];
  int32_t* scales[kMaxMoments];
};
static_assert(sizeof(Row) == 11 * 8);

struct Coefficients {
  static constexpr int kCount = 12;

  explicit Coefficients(const double* c)
      : grad_multiplier(c[0]), l2(c[1]), shrink(c[2]), rate(c[3]), beta1(c[4]), gain1(c[5]), beta2(c[6]), gain2(c[7]),
        root_correction(c[8]), eps(c[9]), nesterov(c[10]), seed(c[11]) {}

  float grad_multiplier, l2, shrink, rate, beta1, gain1, beta2, gain2, root_correction, eps, nesterov;
  uint32_t seed;
};

// Advances the moments and returns the direction of descent.
template <Rule kRule>
OG_INLINE Floats advance(const Coefficients& c, Floats grad, Floats* moments) {
  if constexpr (kRule == Rule::kSgd) return grad;
  if constexpr (kRule == Rule::kAdagrad) {
    moments[0] += grad * grad;
    return grad / (square_root(moments[0]) + c.eps);
  }
  moments[0] = moments[0] * c.beta1 + grad * c.gain1;
  if constexpr (kRule == Rule::kMomentum) return c.nesterov != 0 ? grad + moments[0] * c.nesterov : moments[0];
  Floats second = moments[1] = moments[1] * c.beta2 + grad * c.gain2 * grad;
  if constexpr (kRule == Rule::kAmsgrad) {
    // A NaN on either side stays, as in torch.maximum.
    second = moments[2] = (moments[2] > second) | (moments[2] != moments[2]) ? moments[2] : second;
  }
  return moments[0] / (square_root(second) * c.root_correction + c.eps);
}

// The hardware's own prefetch stops at each 4 KiB page, and there are up to six streams here.
// Reaching further ahead costs a Zen 4 up to a fifth of its bandwidth.
constexpr int64_t kAhead = 128;

// Updates [begin, end), whole vectors. The formats are tested inside the loop: those branches are always predicted.
template <Rule kRule, bool kQuantized>
void update_vectors(const Row row, const Coefficients c, int64_t begin, int64_t end) {
  constexpr int kMoments = moment_count(kRule);
  const bool stochastic = row.kind == Master::kStochastic;
  const Weights weights{row.format, row.kind, row.param, stochastic ? nullptr : row.master, (uint32_t)(uintptr_t)row.master};
  const int64_t grad_bytes = item_bytes(row.grad_format), param_bytes = item_bytes(row.format);
  const int64_t master_bytes = weights.master_bytes();
  alignas(64) float block[kMaxMoments][kBlock];
  for (int64_t start = begin; start < end; start += kBlock) {
    const int64_t stop = std::min(start + kBlock, end);
    int32_t tops[kMaxMoments] = {};
    if constexpr (kQuantized)
      for (int k = 0; k < kMoments; ++k) tops[k] = load<int32_t>(row.scales[k] + start / kBlock);
    for (int64_t i = start; i < stop; i += kLanes) {
      if (i % 16 == 0) {
        __builtin_prefetch(row.grad + (i + kAhead) * grad_bytes);
        __builtin_prefetch(row.param + (i + kAhead) * param_bytes);
        if (weights.master) __builtin_prefetch(weights.master + (i + kAhead) * master_bytes);
        for (int k = 0; k < kMoments; ++k) __builtin_prefetch(row.moments[k] + (i + kAhead) * (kQuantized ? 1 : 4));
      }
      Floats moments[kMaxMoments];
      for (int k = 0; k < kMoments; ++k) {
        if (!kQuantized) moments[k] = load<Floats>(row.moments[k] + 4 * i);
        else if (k == 0 && starts_signed(kRule)) moments[k] = decode<true>(row.moments[k] + i, tops[k]);
        else moments[k] = decode<false>(row.moments[k] + i, tops[k]);
      }
      Floats weight = weights.read(i);
      Floats grad = load_as(row.grad_format, row.grad, i) * c.grad_multiplier;
      if (c.l2 != 0) grad += weight * c.l2;  // an infinite weight, such as a mask, must not turn into NaN
      weights.write(i, weight * c.shrink - advance<kRule>(c, grad, moments) * c.rate);
      for (int k = 0; k < kMoments; ++k)
        store(kQuantized ? (char*)&block[k][i - start] : row.moments[k] + 4 * i, moments[k]);
    }
    if constexpr (kQuantized) {
      for (int k = 0; k < kMoments; ++k) {
        uint32_t seed = c.seed + k * kMomentStride;
        char* codes = row.moments[k] + start;
        store(row.scales[k] + start / kBlock, k == 0 && starts_signed(kRule)
                                                  ? encode<true>(block[k], stop - start, seed, codes)
                                                  : encode<false>(block[k], stop - start, seed, codes));
      }
    }
  }
}

template <Rule kRule, bool kQuantized>
void update_chunk(const Row& row, const Coefficients& c, int64_t begin, int64_t end) {
  constexpr int64_t kUnit = kQuantized ? kBlock : kLanes;
  const int64_t whole = end - (end - begin) % kUnit;
  update_vectors<kRule, kQuantized>(row, c, begin, whole);
  if (whole == end) return;

  // Padding has no gradient, weight or moments, so it cannot change a block's scale.
  const int64_t padded = (end - whole + kLanes - 1) / kLanes * kLanes;
  Tail<kUnit> grad, param, master, moments[kMaxMoments];
  Row tail = row;
  tail.grad = grad.fill(row.grad, item_bytes(row.grad_format), whole, end, padded);
  tail.param = param.fill(row.param, item_bytes(row.format), whole, end, padded);
  if (row.kind == Master::kStochastic) tail.master = (char*)((uintptr_t)row.master + whole);
  else tail.master = master.fill(row.master, row.kind == Master::kLowBits ? 2 : 4, whole, end, padded);
  for (int k = 0; k < moment_count(kRule); ++k) {
    tail.moments[k] = moments[k].fill(row.moments[k], kQuantized ? 1 : 4, whole, end, padded);
    if (kQuantized) tail.scales[k] += whole / kBlock;
  }
  update_vectors<kRule, kQuantized>(tail, c, 0, padded);
  param.write_back();
  master.write_back();
  for (const auto& moment : moments) moment.write_back();
}

template <Rule kRule>
void update_chunk(const Row& row, const Coefficients& c, int64_t begin, int64_t end) {
  (row.quantized ? update_chunk<kRule, true> : update_chunk<kRule, false>)(row, c, begin, end);
}

}  // namespace

// values: the sets of coefficients that the rows refer to.
OG_EXPORT void OG_KERNEL(update)(const Row* rows, int64_t count, double* values) {
  static_assert(Chunks::kNumel % kBlock == 0);
  Chunks(rows, count).run(rows, [values](const Row& row, int64_t begin, int64_t end, int64_t) {
    const Coefficients c(values + row.coefficients * Coefficients::kCount);
    switch (row.rule) {
      case Rule::kSgd: return update_chunk<Rule::kSgd, false>(row, c, begin, end);
      case Rule::kMomentum: return update_chunk<Rule::kMomentum>(row, c, begin, end);
      case Rule::kAdagrad: return update_chunk<Rule::kAdagrad>(row, c, begin, end);
      case Rule::kAdam: return update_chunk<Rule::kAdam>(row, c, begin, end);
      case Rule::kAmsgrad: return update_chunk<Rule::kAmsgrad>(row, c, begin, end);
    }
  });
}
