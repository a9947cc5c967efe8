// Puts the arena under PyTorch's CPU allocator, by redirecting libc10's calls to its own alloc_cpu and free_cpu.
//
// No C++ type of PyTorch's is involved, and its profiler still sees every tensor. malloc and free are left alone:
// memory profilers redirect those, and would hand the arena's addresses to libc.
#include "core/core.h"

#if defined(__linux__) && defined(__LP64__)
#include <link.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cstring>
#include <mutex>

#include "heap/heap.h"

namespace {

using Allocate = void* (*)(size_t);
using Free = void (*)(void*);
using og::Arena;

// Saved activations move to the store from this size on. In malloc's heap, each would leave a hole that stays resident.
constexpr size_t kSmallestBytes = 16 << 10;
constexpr char kAllocateName[] = "_ZN3c109alloc_cpuEm", kFreeName[] = "_ZN3c108free_cpuEPv";

// None of these has a destructor, because tensors are freed until the process ends.
Allocate torch_allocate;
Free torch_free;
Arena* arena;
std::mutex mutex;
std::atomic<uintptr_t> range_begin, range_end;
std::atomic<int64_t> users;

void* allocate_tensor(size_t nbytes) {
  if (nbytes >= kSmallestBytes && users > 0) {
    const std::lock_guard lock(mutex);
    if (void* address = arena->allocate(nbytes)) return address;
  }
  // What the arena has no room for is PyTorch's to find, or to refuse in its own words.
  return torch_allocate(nbytes);
}

void free_tensor(void* address) {
  const auto number = reinterpret_cast<uintptr_t>(address);
  if (number >= range_end || number < range_begin) return torch_free(address);
  const std::lock_guard lock(mutex);
  arena->free(address);
}

// Until the hooks are confirmed they only watch for one allocation of a known size, and for its end.
size_t probe_bytes;
std::atomic<void*> probe;
std::atomic<bool> probe_freed;

void* allocate_watched(size_t nbytes) {
  void* address = torch_allocate(nbytes);
  if (nbytes == probe_bytes) probe = address;
  return address;
}

void free_watched(void* address) {
  if (address && address == probe) probe_freed = true;
  torch_free(address);
}

// The loaded file that defines alloc_cpu.
struct Library {
  uintptr_t base;
  const Elf64_Dyn* dynamic;
  uintptr_t read_only_begin, read_only_end;
} library;

int find_library(dl_phdr_info* info, size_t, void*) {
  Library found{info->dlpi_addr, nullptr, 0, 0};
  bool holds = false;
  for (const Elf64_Phdr* segment = info->dlpi_phdr; segment < info->dlpi_phdr + info->dlpi_phnum; ++segment) {
    const uintptr_t begin = found.base + segment->p_vaddr, end = begin + segment->p_memsz;
    const auto function = reinterpret_cast<uintptr_t>(torch_allocate);
    if (segment->p_type == PT_LOAD) holds |= begin <= function && function < end;
    if (segment->p_type == PT_DYNAMIC) found.dynamic = reinterpret_cast<const Elf64_Dyn*>(begin);
    if (segment->p_type == PT_GNU_RELRO) {
      found.read_only_begin = begin & -Arena::kPageBytes;
      found.read_only_end = end & -Arena::kPageBytes;
    }
  }
  if (holds) library = found;
  return holds;
}

uintptr_t dynamic_value(int64_t tag) {
  for (const Elf64_Dyn* entry = library.dynamic; entry->d_tag != DT_NULL; ++entry)
    if (entry->d_tag == tag) return entry->d_un.d_val;
  return 0;
}

template <class T>
const T* dynamic_table(int64_t tag) {
  // glibc has added the base already, and musl has not.
  const uintptr_t address = dynamic_value(tag);
  return reinterpret_cast<const T*>(address < library.base ? address + library.base : address);
}

// The word through which the library calls `name`, or null.
void** find_slot(const char* name) {
  if (!library.dynamic || dynamic_value(DT_PLTREL) != DT_RELA) return nullptr;
  const auto* symbols = dynamic_table<Elf64_Sym>(DT_SYMTAB);
  const auto* names = dynamic_table<char>(DT_STRTAB);
  const auto* calls = dynamic_table<Elf64_Rela>(DT_JMPREL);
  for (size_t i = 0, count = dynamic_value(DT_PLTRELSZ) / sizeof *calls; i < count; ++i)
    if (!std::strcmp(names + symbols[ELF64_R_SYM(calls[i].r_info)].st_name, name))
      return reinterpret_cast<void**>(library.base + calls[i].r_offset);
  return nullptr;
}

// Changes nothing, and returns false, unless the library's calls to `name` go to `from` now.
template <class Function>
bool redirect(const char* name, Function from, Function to) {
  void** slot = find_slot(name);
  if (!slot || *slot != reinterpret_cast<void*>(from)) return false;
  const uintptr_t page = reinterpret_cast<uintptr_t>(slot) & -Arena::kPageBytes;
  const bool read_only = library.read_only_begin <= page && page < library.read_only_end;
  if (read_only && mprotect(reinterpret_cast<void*>(page), Arena::kPageBytes, PROT_READ | PROT_WRITE)) return false;
  __atomic_store_n(slot, reinterpret_cast<void*>(to), __ATOMIC_SEQ_CST);
  if (read_only) mprotect(reinterpret_cast<void*>(page), Arena::kPageBytes, PROT_READ);
  return true;
}

// A child keeps the tensors that it inherited, and takes new ones from PyTorch. It drops its share of the idle pages,
// which the parent would otherwise have to copy before each write.
void after_fork_in_child() {
  users = 0;
  arena->limit_idle(0);
  arena->release(SIZE_MAX);
  mutex.unlock();
}

bool create_arena() {
  // Under `ulimit -v` the reservation would take addresses that the program needs.
  rlimit limit;
  if (getrlimit(RLIMIT_AS, &limit) || limit.rlim_cur != RLIM_INFINITY) return false;
  // Linux refuses to fork a process with one writable mapping that is larger than the machine's memory.
  const size_t nbytes = (sysconf(_SC_PHYS_PAGES) * Arena::kPageBytes & -Arena::kChunkBytes) - Arena::kChunkBytes;
  if (!(arena = Arena::reserve(nbytes))) return false;
  range_begin = reinterpret_cast<uintptr_t>(arena->begin());
  range_end = range_begin + nbytes;
  return !pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, after_fork_in_child);
}

}  // namespace

// Call once, after PyTorch has made and dropped a tensor. Then make and drop one of `nbytes`, and call og_heap_install.
OG_EXPORT void og_heap_watch(Allocate allocate, Free free, size_t nbytes) {
  // With larger base pages, a huge page is 32 MiB or more.
  if (torch_allocate || sysconf(_SC_PAGESIZE) != Arena::kPageBytes) return;
  torch_allocate = allocate;
  torch_free = free;
  probe_bytes = nbytes;
  dl_iterate_phdr(find_library, nullptr);
  redirect(kAllocateName, allocate, allocate_watched);
  redirect(kFreeName, free, free_watched);
}

// Returns whether the arena is in place; if not, the process is as it was. The calls below need it in place.
OG_EXPORT bool og_heap_install() {
  redirect(kAllocateName, allocate_watched, torch_allocate);
  redirect(kFreeName, free_watched, torch_free);
  if (probe_freed.exchange(false) && create_arena() && redirect(kFreeName, torch_free, free_tensor))
    redirect(kAllocateName, torch_allocate, allocate_tensor);
  void** slot = find_slot(kAllocateName);
  return slot && *slot == reinterpret_cast<void*>(allocate_tensor);
}

// New tensors come from the arena until each og_heap_open has had its og_heap_close.
OG_EXPORT void og_heap_open(size_t most_idle_bytes) {
  const std::lock_guard lock(mutex);
  arena->limit_idle(most_idle_bytes);
  ++users;
}

OG_EXPORT void og_heap_close() {
  const std::lock_guard lock(mutex);
  if (--users > 0) return;
  arena->limit_idle(0);
  arena->trim();
}

OG_EXPORT void og_heap_release(size_t nbytes) {
  const std::lock_guard lock(mutex);
  arena->release(nbytes);
}

OG_EXPORT void og_heap_age() {
  const std::lock_guard lock(mutex);
  arena->age();
}

OG_EXPORT void og_heap_trim() {
  const std::lock_guard lock(mutex);
  arena->trim();
}

OG_EXPORT size_t og_heap_live_bytes() {
  const std::lock_guard lock(mutex);
  return arena->live_bytes();
}

#endif
