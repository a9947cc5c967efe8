// Which instruction sets this CPU runs, the link to PyTorch's thread pool, and each thread's scratch memory.
#include "core/core.h"

#include <cstring>
#include <new>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif
#if __has_include(<sys/mman.h>)
#include <sys/mman.h>
#endif

namespace {

// torch_parallel_for of PyTorch's stable C shim. Borrowing its team avoids a second pool that spins beside it.
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, og::RangeFunction function, void* context);
ParallelFor parallel_for = nullptr;

struct Scratch {
  static constexpr std::align_val_t kAlignment{og::kScratchBytes};
  void* start = nullptr;
  ~Scratch() { ::operator delete(start, kAlignment); }
};

}  // namespace

float* og::scratch() {
  thread_local Scratch own;
  if (!own.start) {
    own.start = ::operator new(kScratchBytes, Scratch::kAlignment, std::nothrow);
#ifdef MADV_HUGEPAGE
    // In one huge page, a packed block spreads evenly over the sets of a physically indexed cache.
    if (own.start) madvise(own.start, kScratchBytes, MADV_HUGEPAGE);
#endif
  }
  return static_cast<float*>(own.start);
}

void og::split_range(int64_t count, RangeFunction function, void* context) {
  if (count > 1 && parallel_for && parallel_for(0, count, 1, function, context) == 0) return;
  function(0, count, context);
}

OG_EXPORT void og_set_parallel_for(ParallelFor function) { parallel_for = function; }

OG_EXPORT int32_t og_supports(const char* isa) {
#if defined(__x86_64__)
  // Every CPU with AVX2 has F16C too.
  if (!std::strcmp(isa, "avx2")) return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (!std::strcmp(isa, "avx512"))
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  // Not every compiler's __builtin_cpu_supports knows this one.
  if (unsigned eax, other; !std::strcmp(isa, "avx512_bf16"))
    return og_supports("avx512") && __get_cpuid_count(7, 1, &eax, &other, &other, &other) && (eax >> 5 & 1);
  if (!std::strcmp(isa, "int8_dot")) return og_supports("avx512") && __builtin_cpu_supports("avx512vnni");
#elif defined(__aarch64__)
  if (!std::strcmp(isa, "neon")) return 1;
#if defined(__ARM_FEATURE_DOTPROD) || defined(__APPLE__)
  if (!std::strcmp(isa, "int8_dot")) return 1;
#elif defined(HWCAP_ASIMDDP)
  if (!std::strcmp(isa, "int8_dot")) return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#endif
#endif
  return !std::strcmp(isa, "scalar");
}
