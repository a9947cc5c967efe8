// Reduces the ranks' terms in rank order. 16-bit values are combined in fp32 and rounded once.
#include <type_traits>

#include "comm/comm.h"
#include "core/core.h"
#include "core/simd.h"

namespace {

template <class Scalar>
struct Plain {
  typedef Scalar Vector __attribute__((vector_size(sizeof(Floats))));
  static constexpr int64_t kSize = sizeof(Scalar);
  static OG_INLINE Vector read(const char* from) { return load<Vector>(from); }
  static OG_INLINE void write(char* to, Vector x) { store(to, x); }
};

struct Fp16 {
  using Vector = Floats;
  static constexpr int64_t kSize = 2;
  static OG_INLINE Vector read(const char* from) { return load_fp16(from); }
  static OG_INLINE void write(char* to, Vector x) { store_fp16(to, x); }
};

struct Bf16 {
  using Vector = Floats;
  static constexpr int64_t kSize = 2;
  static OG_INLINE Vector read(const char* from) { return load_bf16(from); }
  static OG_INLINE void write(char* to, Vector x) { store_bf16(to, x); }
};

// A NaN on either side wins, as in torch.maximum.
template <og::ReduceOp kOp, class Vector>
OG_INLINE Vector combine(Vector a, Vector b) {
  if constexpr (kOp == og::ReduceOp::kSum) return a + b;
  if constexpr (kOp == og::ReduceOp::kMax) return (a > b) | (a != a) ? a : b;
  if constexpr (kOp == og::ReduceOp::kMin) return (a < b) | (a != a) ? a : b;
}

template <og::ReduceOp kOp, class In, class Out>
void reduce(const char* const* terms, int64_t term_count, int64_t first, int64_t count, char* out, bool accumulate) {
  using Vector = typename In::Vector;
  constexpr int64_t kStep = sizeof(Vector) / sizeof(Vector{}[0]);
  auto one_vector = [&](auto read_term, char* to) {
    Vector total = read_term(0);
    for (int64_t t = 1; t < term_count; ++t) total = combine<kOp>(total, read_term(t));
    Out::write(to, accumulate ? combine<kOp>(Out::read(to), total) : total);
  };
  int64_t i = 0;
  for (; i + kStep <= count; i += kStep) {
    one_vector([&](int64_t t) { return In::read(terms[t] + (first + i) * In::kSize); }, out + i * Out::kSize);
  }
  if (int64_t rest = count - i) {
    char term[sizeof(Vector)] = {}, result[sizeof(Vector)] = {};
    auto read_rest = [&](int64_t t) {
      std::memcpy(term, terms[t] + (first + i) * In::kSize, rest * In::kSize);
      return In::read(term);
    };
    if (accumulate) std::memcpy(result, out + i * Out::kSize, rest * Out::kSize);
    one_vector(read_rest, result);
    std::memcpy(out + i * Out::kSize, result, rest * Out::kSize);
  }
}

template <og::ReduceOp kOp>
auto choose(const og::Reduction& how) {
  // Integer sums wrap around, as PyTorch's do; only unsigned arithmetic is allowed to.
  constexpr bool kWraps = kOp == og::ReduceOp::kSum;
  using Int32 = Plain<std::conditional_t<kWraps, uint32_t, int32_t>>;
  using Int64 = Plain<std::conditional_t<kWraps, uint64_t, int64_t>>;
  using Fp32 = Plain<float>;
  bool widen = how.out_size != how.term_size;
  switch (how.type) {
    case og::ReduceType::kFloat16: return widen ? reduce<kOp, Fp16, Fp32> : reduce<kOp, Fp16, Fp16>;
    case og::ReduceType::kBfloat16: return widen ? reduce<kOp, Bf16, Fp32> : reduce<kOp, Bf16, Bf16>;
    case og::ReduceType::kFloat64: return reduce<kOp, Plain<double>, Plain<double>>;
    case og::ReduceType::kInt32: return reduce<kOp, Int32, Int32>;
    case og::ReduceType::kInt64: return reduce<kOp, Int64, Int64>;
    default: return reduce<kOp, Fp32, Fp32>;
  }
}

}  // namespace

OG_EXPORT void OG_KERNEL(reduce)(const og::Reduction* how, const char* const* terms, int64_t term_count, int64_t first,
                                 int64_t count, char* out) {
  auto kernel = how->op == og::ReduceOp::kSum   ? choose<og::ReduceOp::kSum>(*how)
                : how->op == og::ReduceOp::kMax ? choose<og::ReduceOp::kMax>(*how)
                                                : choose<og::ReduceOp::kMin>(*how);
  kernel(terms, term_count, first, count, out, how->accumulate);
}
