// Runs the native core's kernels for another process, so that tests reach a CPU that is only emulated.
// Usage: driver LIBRARY ISA. It first writes whether the ISA is supported, then answers requests (see paths.py).
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#include <windows.h>

static const size_t page = 4096;
static void* open_core(const char* path) {
  _setmode(0, _O_BINARY);
  _setmode(1, _O_BINARY);
  return LoadLibraryA(path);
}
static void* dlsym(void* core, const char* name) { return (void*)GetProcAddress((HMODULE)core, name); }
static const char* dlerror() { return "cannot load the core"; }
static char* map_guarded(size_t bytes) {
  return (char*)VirtualAlloc(VirtualAlloc(nullptr, bytes + page, MEM_RESERVE, PAGE_NOACCESS), bytes, MEM_COMMIT, PAGE_READWRITE);
}
static void munmap(void* start, size_t) { VirtualFree(start, 0, MEM_RELEASE); }
#else
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

static const size_t page = sysconf(_SC_PAGESIZE);
static void* open_core(const char* path) { return dlopen(path, RTLD_NOW); }
static char* map_guarded(size_t bytes) {
  char* start = (char*)mmap(nullptr, bytes + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mprotect(start + bytes, page, PROT_NONE);
  return start;
}
#endif

static void receive(void* to, size_t bytes) {
  if (bytes && fread(to, 1, bytes, stdin) != bytes) exit(0);
}

int main(int, char** argv) {
  void* core = open_core(argv[1]);
  if (!core) return fprintf(stderr, "%s\n", dlerror()), 1;
  putchar(reinterpret_cast<int32_t (*)(const char*)>(dlsym(core, "og_supports"))(argv[2]));
  for (;;) {
    fflush(stdout);
    struct {
      char name[32];
      int64_t rows, width, value_count;
    } request;
    receive(&request, sizeof request);
    std::vector<int64_t> cells(request.rows * request.width), sizes(cells.size());
    std::vector<double> values(request.value_count);
    receive(cells.data(), 8 * cells.size());
    receive(sizes.data(), 8 * sizes.size());
    receive(values.data(), 8 * values.size());

    // Each array ends at a page that cannot be touched, so a read or write past its end kills the driver.
    auto mapped = [&](size_t i) { return (sizes[i] + page - 1) / page * page; };
    for (size_t i = 0; i < cells.size(); ++i) {
      if (!sizes[i]) continue;
      cells[i] = (int64_t)(map_guarded(mapped(i)) + mapped(i) - sizes[i]);
      receive((void*)cells[i], sizes[i]);
    }
    std::string symbol = std::string("og_") + request.name + "_" + argv[2];
    reinterpret_cast<void (*)(void*, int64_t, double*)>(dlsym(core, symbol.c_str()))(cells.data(), request.rows, values.data());
    if (!values.empty()) fwrite(values.data(), 8, values.size(), stdout);
    for (size_t i = 0; i < cells.size(); ++i) {
      if (!sizes[i]) continue;
      fwrite((void*)cells[i], 1, sizes[i], stdout);
      munmap((char*)cells[i] + sizes[i] - mapped(i), mapped(i) + page);
    }
  }
}
