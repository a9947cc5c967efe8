// What every source of the native core shares: symbol export and threads.
#pragma once

#include <atomic>
#include <cstdint>

#ifdef _WIN32
#define OG_EXPORT extern "C" __declspec(dllexport)
#else
#define OG_EXPORT extern "C" __attribute__((visibility("default")))
#endif

// In a NAME.isa.cpp source, OG_KERNEL(update) names og_update_avx2, og_update_neon and so on.
#define OG_PASTE(name, isa) og_##name##_##isa
#define OG_EXPAND(name, isa) OG_PASTE(name, isa)
#define OG_KERNEL(name) OG_EXPAND(name, OG_ISA)

namespace og {

using RangeFunction = void (*)(int64_t begin, int64_t end, void* context);

// Splits [0, count) over PyTorch's threads, or runs it here where there are none to borrow.
void split_range(int64_t count, RangeFunction function, void* context);

// Calls task(i) for each i in [0, count). A thread takes the next task when it is free, so a slow core holds nobody up.
template <class Task>
void for_each_task(int64_t count, const Task& task) {
  struct Queue {
    const Task& task;
    int64_t count;
    std::atomic<int64_t> next;
  } queue{task, count, {0}};
  auto drain = [](int64_t, int64_t, void* context) {
    Queue& queue = *static_cast<Queue*>(context);
    for (int64_t i; (i = queue.next.fetch_add(1, std::memory_order_relaxed)) < queue.count;) queue.task(i);
  };
  split_range(count, drain, &queue);
}

constexpr int64_t kScratchBytes = 2 << 20;

// Memory that the calling thread keeps until it ends. Null if the system has none to give.
float* scratch();

// As for_each_task, with calls of task(i, scratch). False if a task was left out for want of memory.
template <class Task>
bool for_each_task_with_scratch(int64_t count, const Task& task) {
  std::atomic<bool> done{true};
  for_each_task(count, [&](int64_t i) {
    if (float* memory = scratch()) task(i, memory);
    else done = false;
  });
  return done;
}

}  // namespace og
