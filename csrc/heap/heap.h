// An arena for large tensors: best fit over one reserved range of huge pages, with its records kept outside the range.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <utility>
#include <vector>

namespace og {

// Pages come and go by the chunk, which is one huge page. A chunk is idle when it is resident and no tensor touches it.
// The caller serialises all calls.
class Arena {
 public:
  static constexpr size_t kPageBytes = 4096, kChunkBytes = 2 << 20;

  // Reserves addresses only, for a whole number of chunks. Null if the system refuses.
  static Arena* reserve(size_t nbytes);

  char* begin() const { return base_; }
  size_t live_bytes() const { return live_bytes_; }
  size_t resident_bytes() const { return resident_chunks_ * kChunkBytes; }

  // Null if there is no room.
  void* allocate(size_t nbytes);
  void free(void* address);

  // Idle chunks beyond this go back to the system at once.
  void limit_idle(size_t nbytes);
  // Hands back idle chunks worth `nbytes`, or all that there are.
  void release(size_t nbytes);
  // Hands back the chunks that have been idle since the last call.
  void age();
  // Hands back every free page, also of the chunks that are partly in use.
  void trim();

 private:
  struct Span {
    size_t nbytes;
    bool free;
  };
  struct Chunk {
    uint32_t live_bytes = 0;
    bool resident = false;
    bool aged = false;
    bool split = false;  // into small pages
  };

  Arena(char* base, size_t nbytes);
  bool extend(size_t end);
  void count(size_t offset, size_t nbytes, bool live);
  void release_chunks(size_t count, bool only_aged);
  void release_pages(size_t begin, size_t end);

  char* const base_;
  std::map<size_t, Span> spans_;               // by offset; they tile the range, and no two free ones touch
  std::set<std::pair<size_t, size_t>> holes_;  // the free spans, as (nbytes, offset)
  std::vector<Chunk> chunks_;                  // those made writable so far
  size_t live_bytes_ = 0, peak_bytes_ = 0;
  size_t resident_chunks_ = 0, idle_chunks_ = 0, most_idle_chunks_ = 0, split_chunks_ = 0;
};

}  // namespace og
