#include "heap/heap.h"

#if defined(__linux__)
#include <sys/mman.h>

#include <algorithm>
#include <new>

namespace og {
namespace {

// Holes may keep this share of the peak resident. Beyond it, a fresh chunk costs an idle one.
constexpr size_t kSlackDivisor = 16;
// Each split chunk can add two mappings, and by default a process may have 65,530.
constexpr size_t kMostSplitChunks = 4096;

size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

}  // namespace

Arena* Arena::reserve(size_t nbytes) {
  // Without MAP_NORESERVE, so that `extend` meets the system's overcommit rules as malloc would.
  void* range = mmap(nullptr, nbytes + 2 * kChunkBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (range == MAP_FAILED) return nullptr;
  return new Arena(reinterpret_cast<char*>(round_up(reinterpret_cast<size_t>(range), kChunkBytes)), nbytes);
}

Arena::Arena(char* base, size_t nbytes) : base_(base), spans_{{0, {nbytes, true}}}, holes_{{nbytes, 0}} {}

void* Arena::allocate(size_t nbytes) {
  const auto hole = holes_.lower_bound({nbytes, 0});
  if (hole == holes_.end()) return nullptr;
  nbytes = round_up(nbytes, kPageBytes);
  const auto [hole_bytes, offset] = *hole;
  try {
    // One page more, for the kernels that read a little past the end of their input.
    if (!extend(offset + nbytes + kPageBytes)) return nullptr;
    if (hole_bytes > nbytes) spans_[offset + nbytes] = {hole_bytes - nbytes, true};
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
  spans_[offset] = {nbytes, false};
  auto rest = holes_.extract(hole);
  rest.value() = {hole_bytes - nbytes, offset + nbytes};
  if (hole_bytes > nbytes) holes_.insert(std::move(rest));

  const size_t before = resident_chunks_;
  count(offset, nbytes, true);
  peak_bytes_ = std::max(peak_bytes_, live_bytes_);
  const size_t most = (peak_bytes_ + peak_bytes_ / kSlackDivisor) / kChunkBytes + 2;
  if (resident_chunks_ > std::max(most, before)) release_chunks(resident_chunks_ - most, false);
  return base_ + offset;
}

void Arena::free(void* address) {
  auto span = spans_.find(static_cast<char*>(address) - base_);
  count(span->first, span->second.nbytes, false);
  if (const auto next = std::next(span); next != spans_.end() && next->second.free) {
    holes_.erase({next->second.nbytes, next->first});
    span->second.nbytes += next->second.nbytes;
    spans_.erase(next);
  }
  if (span != spans_.begin() && std::prev(span)->second.free) {
    const auto previous = std::prev(span);
    holes_.erase({previous->second.nbytes, previous->first});
    previous->second.nbytes += span->second.nbytes;
    spans_.erase(span);
    span = previous;
  }
  span->second.free = true;
  try {
    holes_.insert({span->second.nbytes, span->first});
  } catch (const std::bad_alloc&) {
    // The span is found again when a neighbour is freed.
  }
  if (idle_chunks_ > most_idle_chunks_) release_chunks(idle_chunks_ - most_idle_chunks_, false);
}

void Arena::limit_idle(size_t nbytes) { most_idle_chunks_ = nbytes / kChunkBytes; }

void Arena::release(size_t nbytes) { release_chunks(nbytes / kChunkBytes + (nbytes % kChunkBytes != 0), false); }

void Arena::age() {
  release_chunks(idle_chunks_, true);
  for (Chunk& chunk : chunks_) chunk.aged = !chunk.live_bytes;
  peak_bytes_ = std::min(peak_bytes_, resident_bytes());
}

void Arena::trim() {
  release_chunks(idle_chunks_, false);
  for (const auto& [nbytes, begin] : holes_) {
    const size_t end = begin + nbytes, head_end = std::min(end, round_up(begin, kChunkBytes));
    release_pages(begin, head_end);
    release_pages(std::max(head_end, end / kChunkBytes * kChunkBytes), end);
  }
  peak_bytes_ = live_bytes_;
}

bool Arena::extend(size_t end) {
  const size_t begin = chunks_.size() * kChunkBytes;
  if (end <= begin) return true;
  end = round_up(end, kChunkBytes);
  if (mprotect(base_ + begin, end - begin, PROT_READ | PROT_WRITE)) return false;
  madvise(base_ + begin, end - begin, MADV_HUGEPAGE);
  chunks_.resize(end / kChunkBytes);
  return true;
}

void Arena::count(size_t offset, size_t nbytes, bool live) {
  live_bytes_ = live ? live_bytes_ + nbytes : live_bytes_ - nbytes;
  for (const size_t end = offset + nbytes; offset < end;) {
    Chunk& chunk = chunks_[offset / kChunkBytes];
    const size_t part = std::min(end - offset, kChunkBytes - offset % kChunkBytes);
    if (live) {
      idle_chunks_ -= chunk.resident && !chunk.live_bytes;
      resident_chunks_ += !chunk.resident;
      chunk.live_bytes += part;
      chunk.resident = true;
      chunk.aged = false;
    } else {
      chunk.live_bytes -= part;
      idle_chunks_ += !chunk.live_bytes;
    }
    offset += part;
  }
}

// From the top down, since the large hole up there is the last that best fit takes.
void Arena::release_chunks(size_t count, bool only_aged) {
  count = std::min(count, idle_chunks_);
  for (size_t end = chunks_.size(), begin; count && end; end = begin - (begin == end)) {
    size_t split = 0;
    for (begin = end; count && begin; --begin, --count) {
      Chunk& chunk = chunks_[begin - 1];
      if (!chunk.resident || chunk.live_bytes || (only_aged && !chunk.aged)) break;
      split += chunk.split;
      chunk = {};
    }
    if (begin == end) continue;
    madvise(base_ + begin * kChunkBytes, (end - begin) * kChunkBytes, MADV_DONTNEED);
    if (split) madvise(base_ + begin * kChunkBytes, (end - begin) * kChunkBytes, MADV_HUGEPAGE);
    split_chunks_ -= split;
    resident_chunks_ -= end - begin;
    idle_chunks_ -= end - begin;
  }
}

// For a free range inside one chunk that is in use. The chunk gives up huge pages, or khugepaged would fill it again.
void Arena::release_pages(size_t begin, size_t end) {
  if (begin >= end) return;
  Chunk& chunk = chunks_[begin / kChunkBytes];
  if (!chunk.split) {
    if (split_chunks_ == kMostSplitChunks) return;
    madvise(base_ + begin / kChunkBytes * kChunkBytes, kChunkBytes, MADV_NOHUGEPAGE);
    chunk.split = true;
    ++split_chunks_;
  }
  madvise(base_ + begin, end - begin, MADV_DONTNEED);
}

}  // namespace og
#endif
