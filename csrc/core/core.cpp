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

#if defined(__x86_64__)
// Read from the CPU itself, because with Zig's runtime __builtin_cpu_supports says no to everything.
struct X86Features {
  bool avx2 = false, avx512 = false, avx512_bf16 = false, avx512_vnni = false;

  X86Features() {
    auto all = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
    unsigned eax, ebx, ecx, edx, saved_registers;
    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !all(ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return;
    // The system must also save the wide registers: bits 1 and 2 for AVX, and 5 to 7 for AVX-512.
    asm volatile("xgetbv" : "=a"(saved_registers), "=d"(edx) : "c"(0));
    if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx)) return;
    avx2 = all(saved_registers, 0x06) && all(ebx, bit_AVX2);
    avx512 = avx2 && all(saved_registers, 0xE0) && all(ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
    avx512_vnni = avx512 && all(ecx, bit_AVX512VNNI);
    avx512_bf16 = avx512 && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && all(eax, 1 << 5);
  }
};
#endif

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
  static const X86Features has;
  if (!std::strcmp(isa, "avx2")) return has.avx2;
  if (!std::strcmp(isa, "avx512")) return has.avx512;
  if (!std::strcmp(isa, "avx512_bf16")) return has.avx512_bf16;
  if (!std::strcmp(isa, "int8_dot")) return has.avx512_vnni;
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
