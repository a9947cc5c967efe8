// The state of the emulated card: its memory, streams, pinned pages, counts and clock. Nothing here knows PyTorch.
//
// Work runs at once, in the order of the calls. What a GPU would have left unordered is found with vector clocks: each
// stream, and the host, knows up to which launch of every other stream it has waited.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <random>
#include <string>
#include <vector>

namespace emulator {

constexpr int kStreams = 33;  // the default stream, and a pool as large as PyTorch's
constexpr size_t kAlignment = 64;
constexpr int kPoison = 0xFF;  // a NaN in every floating type

// Python reads and writes these. `State` in library.py repeats the layout.
struct State {
  int64_t capacity, allowed, used, peak, rounding;
  int64_t operators, waits, uploaded_bytes, downloaded_bytes, pageable_bytes, statistics_calls;
  int64_t timed;
  double haste;
  double flops, memory_bytes_per_second, bus_bytes_per_second, launch_seconds;
  double compute_seconds, upload_seconds, download_seconds;
  void (*on_operator)(const char*);
  void (*on_wait)();
};

inline char* aligned_bytes(size_t nbytes) {
  return static_cast<char*>(std::aligned_alloc(kAlignment, (nbytes / kAlignment + 1) * kAlignment));
}

struct Range {
  char *begin, *end;
  size_t size() const { return end - begin; }
  bool overlaps(Range other) const { return std::max(begin, other.begin) < std::min(end, other.end); }
  bool contains(Range other) const { return begin <= other.begin && other.end <= end; }
};

struct Use {
  Range range;
  bool writes;
};

// How many launches of each stream lie before some point, and the time by which they have ended.
struct Progress {
  std::array<int64_t, kStreams> launches{};
  double time = 0;

  void join(const Progress& other) {
    for (int i = 0; i < kStreams; i++) launches[i] = std::max(launches[i], other.launches[i]);
    time = std::max(time, other.time);
  }
};

struct Launch {
  int stream;
  int64_t number;
  bool precedes(const Progress& point) const { return number <= point.launches[stream]; }
};

enum Engine { kCompute, kUpload, kDownload };

class Card {
 public:
  State state{};
  std::string faults;
  static inline thread_local int stream = 0;
  static inline thread_local double* own_time = nullptr;

  // The calling thread's virtual time. Threads without one of their own, such as autograd's, share the main thread's.
  double& now() { return own_time ? *own_time : main_time_; }

  int new_stream() {
    Lock lock(mutex_);
    return 1 + streams_made_++ % (kStreams - 1);
  }

  // Null if the bytes do not fit. They may be any that were freed on this stream, so they inherit all those uses.
  void* allocate(size_t nbytes) {
    Lock lock(mutex_);
    nbytes = (nbytes + state.rounding - 1) / state.rounding * state.rounding;
    if (state.used + int64_t(nbytes) > std::min(state.allowed, state.capacity)) return nullptr;
    auto* begin = aligned_bytes(nbytes);
    if (!begin) return nullptr;
    std::memset(begin, kPoison, nbytes);
    state.used += nbytes;
    state.peak = std::max(state.peak, state.used);
    Allocation& made = allocations_[begin] = {{begin, begin + nbytes}, stream};
    for (int other = 0; other < kStreams; other++) {
      Launch last{other, freed_[stream].launches[other]};
      if (!last.precedes(host_)) made.history.push_back({{made.range, true}, last, "a use of memory since freed"});
    }
    return begin;
  }

  void free(void* begin) {
    Lock lock(mutex_);
    auto node = allocations_.extract(static_cast<char*>(begin));
    Allocation& gone = node.mapped();
    for (const Access& access : gone.history) {
      int64_t& last = freed_[gone.stream].launches[access.launch.stream];
      if (!gone.recorded[access.launch.stream]) last = std::max(last, access.launch.number);
    }
    if (gone.is_counted) state.used -= gone.range.size();
    std::free(begin);
  }

  // `Tensor.record_stream`: the allocator will not reuse the memory while that stream may use it.
  void record_stream(void* address, int user) {
    Lock lock(mutex_);
    Allocation* found = allocation_at(static_cast<char*>(address));
    if (found && user != found->stream) found->recorded[user] = true;
  }

  // Queues work on the current stream. Returns what is wrong with it, or nothing.
  std::string launch(const char* name, const std::vector<Use>& uses, Engine engine, double seconds) {
    Lock lock(mutex_);
    Progress& progress = streams_[stream];
    progress.join(host_);
    Launch launch{stream, ++progress.launches[stream]};
    if (state.timed) advance(progress, engine, seconds);
    std::string fault;
    for (const Use& use : uses) {
      Allocation* allocation = allocation_at(use.range.begin);
      if (!allocation) continue;
      for (const Access& earlier : allocation->history) {
        bool conflicts = (use.writes || earlier.use.writes) && use.range.overlaps(earlier.use.range);
        if (conflicts && !earlier.launch.precedes(progress))
          fault = std::string("a wait is missing: ") + name + " on stream " + std::to_string(stream) + " races with " +
                  earlier.name + " on stream " + std::to_string(earlier.launch.stream) + "\n";
      }
      std::erase_if(allocation->history, [&](const Access& earlier) {
        bool is_hidden = use.range.contains(earlier.use.range) && use.writes >= earlier.use.writes;
        return earlier.launch.precedes(is_hidden ? progress : host_);
      });
      allocation->history.push_back({use, launch, name});
    }
    faults += fault;
    return fault;
  }

  // Before a copy touches host memory: ends the copies of those bytes that its stream has waited for.
  void end_copies_before(Range host) {
    Lock lock(mutex_);
    end_copies([&](const Copy& copy) { return copy.host.overlaps(host) && copy.launch.precedes(streams_[stream]); });
  }

  // Makes the copy that was just launched last until the host waits for it. Till then a download's target is poisoned.
  void prolong_copy(Range host, Engine engine) {
    Lock lock(mutex_);
    copies_.push_back({host, engine, {stream, streams_[stream].launches[stream]}, {host.begin, host.end}});
    if (engine == kDownload) std::memset(host.begin, kPoison, host.size());
  }

  Progress record(int of) {
    Lock lock(mutex_);
    Progress point = streams_[of];
    point.time = std::max(point.time, now());
    return point;
  }

  Progress record_all() {
    Progress point;
    for (int each = 0; each < kStreams; each++) point.join(record(each));
    return point;
  }

  void make_wait(int waiter, const Progress& point) {
    Lock lock(mutex_);
    streams_[waiter].join(point);
  }

  void reach(const Progress& point) {
    Lock lock(mutex_);
    now() = std::max(now(), point.time);
    host_.join({point.launches});
    end_copies([&](const Copy& copy) { return copy.launch.precedes(host_); });
  }

  // Without a clock, work that nobody has waited for is found to have ended only by chance.
  bool query(const Progress& point) {
    Lock lock(mutex_);
    bool is_known = std::ranges::equal(point.launches, host_.launches, std::less_equal());
    bool has_ended = state.timed ? point.time <= now() : is_known || chance_(random_) < state.haste;
    if (has_ended) reach(point);
    return has_ended;
  }

  // For a new test, which gets the whole card whatever the last one left on it.
  void start_afresh() {
    Lock lock(mutex_);
    for (auto& [_, allocation] : allocations_) allocation.is_counted = false;
    state.used = state.peak = 0;
    random_.seed(0);
  }

  // False if some of the bytes are pinned already.
  bool pin(Range host) {
    Lock lock(mutex_);
    auto next = pinned_.lower_bound(host.end);
    if (next != pinned_.begin() && std::prev(next)->second.overlaps(host)) return false;
    pinned_[host.begin] = host;
    return true;
  }

  // PyTorch's own pinned memory outlives the copies that use it. Pages that were pinned in place do not.
  bool unpin(void* begin, bool outlives_copies) {
    Lock lock(mutex_);
    auto node = pinned_.extract(static_cast<char*>(begin));
    if (!node) return false;
    bool was_in_use = end_copies([&](const Copy& copy) { return copy.host.overlaps(node.mapped()); });
    if (was_in_use && !outlives_copies) faults += "pages were unpinned during a copy\n";
    return true;
  }

  bool is_pinned(const void* address) {
    Lock lock(mutex_);
    auto next = pinned_.upper_bound(const_cast<char*>(static_cast<const char*>(address)));
    return next != pinned_.begin() && address < std::prev(next)->second.end;
  }

 private:
  using Lock = std::lock_guard<std::recursive_mutex>;
  struct Access {
    Use use;
    Launch launch;
    const char* name;
  };
  struct Allocation {
    Range range;
    int stream;
    bool is_counted = true;
    std::array<bool, kStreams> recorded{};
    std::vector<Access> history;  // the uses that may not have ended
  };
  struct Copy {
    Range host;
    Engine engine;
    Launch launch;
    std::vector<char> bytes;
  };

  Allocation* allocation_at(char* address) {
    auto next = allocations_.upper_bound(address);
    if (next == allocations_.begin()) return nullptr;
    Allocation& found = std::prev(next)->second;
    return address < found.range.end ? &found : nullptr;
  }

  // Streams share the three engines, each of which does one thing at a time.
  void advance(Progress& progress, Engine engine, double seconds) {
    now() += state.launch_seconds;
    progress.time = std::max(progress.time, now());
    if (seconds == 0) return;
    progress.time = engine_times_[engine] = std::max(progress.time, engine_times_[engine]) + seconds;
    double* totals[] = {&state.compute_seconds, &state.upload_seconds, &state.download_seconds};
    *totals[engine] += seconds;
  }

  template <typename Predicate>
  size_t end_copies(Predicate is_due) {
    return copies_.remove_if([&](const Copy& copy) {
      if (!is_due(copy)) return false;
      if (copy.engine == kDownload)
        std::memcpy(copy.host.begin, copy.bytes.data(), copy.host.size());
      else if (std::memcmp(copy.host.begin, copy.bytes.data(), copy.host.size()))
        faults += "host memory changed during an upload\n";
      return true;
    });
  }

  std::recursive_mutex mutex_;
  std::map<char*, Allocation> allocations_;
  std::map<char*, Range> pinned_;
  std::list<Copy> copies_;  // those of pinned memory that the host has not waited for
  std::array<Progress, kStreams> streams_, freed_;
  Progress host_;
  std::array<double, 3> engine_times_{};
  double main_time_ = 0;
  int streams_made_ = 0;
  std::mt19937 random_;
  std::uniform_real_distribution<double> chance_;
};

}  // namespace emulator
