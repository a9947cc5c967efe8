// Collectives through shared memory.
//
// Each rank owns one segment, which only it writes: two payload slots, and a mailbox for every other rank. A
// collective runs in rounds. In a round a rank fills a slot, posts to each peer where its part lies, waits for their
// posts, reads their slots and acknowledges. Rounds are counted by pair, so any subset of the ranks can be a group.
//
// A call returns when it has waited for a while, and is then resumed: Python looks for dead ranks and signals between.
#include "comm/comm.h"

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "core/core.h"

#ifdef __linux__
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace {

using Clock = std::chrono::steady_clock;
using Counter = std::atomic<uint64_t>;
static_assert(Counter::is_always_lock_free, "a lock inside an atomic would not be shared between processes");

constexpr int64_t kCallBytes = 504;
constexpr int64_t kNoteBytes = 2040;
constexpr int64_t kPage = 4096;
constexpr int64_t kLine = 64;
constexpr auto kPatience = std::chrono::milliseconds(50);

// These numbers are repeated in kernels/comm.py.
enum Status : int64_t { kDone, kWaiting, kDiverged, kWrongSize };

struct Call {
  int64_t length;
  char text[kCallBytes];
};

struct Mail {
  int64_t slot, offset, length;
  int64_t sends, expects;  // bytes in the whole collective, to and from the reader
};

struct Mailbox {
  alignas(kLine) Counter posted;
  // A rank gets at most one round ahead of a peer, so two are enough.
  Mail mail[2];
  alignas(kLine) Counter consumed;
  alignas(kLine) std::atomic<uint32_t> asleep;
};

struct Header {
  Counter note_length;  // 0 while the rank is in the job
  char note[kNoteBytes];
  Call calls[2];
  alignas(kLine) Counter latest_slot;
  alignas(kLine) std::atomic<int32_t> cpu;  // where the rank last ran, counted from 1; 0 if that is unknown
};
static_assert(sizeof(Header) <= kPage);

int64_t slots_offset(int64_t world_size) {
  return kPage + (world_size * int64_t{sizeof(Mailbox)} + kPage - 1) / kPage * kPage;
}

// `rows` runs of `run` bytes, `stride` bytes apart.
struct Piece {
  int64_t address, rows, run, stride;
};

// A position in a list of pieces.
class Cursor {
 public:
  Cursor() = default;
  Cursor(const Piece* pieces, int64_t count) : piece_(pieces) {
    for (int64_t i = 0; i < count; ++i) total += pieces[i].rows * pieces[i].run;
    left = total;
  }

  // Calls visit(address, bytes) for each run of the next `bytes` bytes.
  template <class Visit>
  void advance(int64_t bytes, const Visit& visit) {
    left -= bytes;
    while (bytes > 0) {
      int64_t length = std::min(bytes, piece_->run - offset_);
      visit(reinterpret_cast<char*>(piece_->address) + row_ * piece_->stride + offset_, length);
      bytes -= length;
      if ((offset_ += length) < piece_->run) continue;
      offset_ = 0;
      if (++row_ == piece_->rows) row_ = 0, ++piece_;
    }
  }

  // Whether all the bytes that are left lie in one run.
  bool is_contiguous() const { return left > 0 && piece_->run - offset_ == left; }

  int64_t total = 0, left = 0;

 private:
  const Piece* piece_ = nullptr;
  int64_t row_ = 0, offset_ = 0;
};

struct Member {
  int64_t rank;
  int64_t same_as;  // an earlier member that gets the same bytes, or -1
  Cursor send, receive;
  bool active = true;
  Mail mail{};
};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

int32_t current_cpu() {
#ifdef __linux__
  return sched_getcpu() + 1;
#else
  return 0;
#endif
}

// A futex watches 32 bits: the low half of the counter.
[[maybe_unused]] const void* futex_word(const Counter& counter) {
  return reinterpret_cast<const char*>(&counter) + (__BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? 4 : 0);
}

void sleep_while([[maybe_unused]] const Counter& counter, [[maybe_unused]] uint64_t value) {
#ifdef __linux__
  timespec timeout{0, std::chrono::nanoseconds(kPatience).count()};
  if (syscall(SYS_futex, futex_word(counter), FUTEX_WAIT, uint32_t(value), &timeout, nullptr, 0) == 0 ||
      errno == EAGAIN || errno == ETIMEDOUT) {
    return;
  }
#endif
  std::this_thread::sleep_for(std::chrono::microseconds(50));
}

void wake([[maybe_unused]] const Counter& counter) {
#ifdef __linux__
  syscall(SYS_futex, futex_word(counter), FUTEX_WAKE, 1, nullptr, nullptr, 0);
#endif
}

class Endpoint {
 public:
  Endpoint(int64_t rank, int64_t world_size, int64_t slot_bytes)
      : rank_(rank), slot_bytes_(slot_bytes), slots_offset_(slots_offset(world_size)), segments_(world_size) {}

  void attach(int64_t rank, char* segment, int64_t spin_ns) {
    segments_[rank] = segment;
    spin_ = std::chrono::nanoseconds(spin_ns);
  }

  Header& header(int64_t rank) { return *reinterpret_cast<Header*>(segments_[rank]); }
  Mailbox& mailbox(int64_t owner, int64_t peer) { return reinterpret_cast<Mailbox*>(segments_[owner] + kPage)[peer]; }

  // `words` holds the member count, the kernel (0 for a plain swap), a Reduction, and then for each member: its rank,
  // `same_as`, and a count followed by the pieces, first to send and then to receive. A reduction has this rank among
  // its members, and the result is what that member receives. The words must outlive the collective.
  void start(const int64_t* words, const char* call, int64_t call_length) {
    members_.resize(*words++);
    kernel_ = reinterpret_cast<og::ReduceKernel>(*words++);
    how_ = reinterpret_cast<const og::Reduction*>(words);
    words += sizeof(og::Reduction) / sizeof *words;
    auto read_pieces = [&] {
      int64_t count = *words++;
      Cursor cursor(reinterpret_cast<const Piece*>(words), count);
      words += count * (sizeof(Piece) / sizeof *words);
      return cursor;
    };
    int64_t streams = 0;
    for (Member& member : members_) {
      member = Member{words[0], words[1], {}, {}};
      words += 2;
      member.send = read_pieces();
      member.receive = read_pieces();
      streams += member.send.total > 0;
      if (member.same_as >= 0) member.send = members_[member.same_as].send;
      if (member.rank == rank_) own_ = &member;
    }
    if (kernel_) {
      // The terms of one round must cover the same values, so every rank divides its slot alike.
      streams = members_.size();
      for (Member& member : members_) {
        if (&member != own_) member.receive.total = member.receive.left = own_->send.total;
      }
    }
    auto gets_own_bytes = [&](const Member& member) { return member.same_as >= 0 && &members_[member.same_as] == own_; };
    reads_own_in_place_ = kernel_ && own_->same_as < 0 && own_->send.is_contiguous() &&
                          std::none_of(members_.begin(), members_.end(), gets_own_bytes);
    chunk_bytes_ = slot_bytes_ / std::max<int64_t>(streams, 1) / kLine * kLine;
    call_.assign(call, std::min(call_length, kCallBytes));
    first_round_ = true;
    posted_ = false;
  }

  Status resume() {
    for (;; first_round_ = posted_ = false) {
      if (!posted_) {
        if (!wait_for_slot()) return kWaiting;
        post();
        posted_ = true;
      }
      for (Member& member : members_) {
        if (is_live_peer(member) && !wait(member.rank, &Mailbox::posted, mailbox(rank_, member.rank).posted)) {
          return kWaiting;
        }
      }
      Status status = first_round_ ? check() : kDone;
      if (status == kDone) kernel_ ? reduce() : copy();
      bool more = acknowledge();
      if (status != kDone || !more) return status;
    }
  }

  int64_t culprit = -1;            // the rank being waited for, or the one whose size was wrong
  std::vector<std::string> heard;  // each member's call, after kDiverged

 private:
  bool is_live_peer(const Member& member) const { return member.active && member.rank != rank_; }
  char* slot(int64_t rank, int64_t index) { return segments_[rank] + slots_offset_ + index * slot_bytes_; }

  const Mail& mail_from(int64_t rank) {
    return rank == rank_ ? own_->mail : mailbox(rank, rank_).mail[mailbox(rank_, rank).posted % 2];
  }

  // Spins for about as long as a sleep would cost, then sleeps, which leaves the core to the ranks that have work.
  bool wait(int64_t peer, Counter Mailbox::*which, uint64_t target) {
    const Counter& counter = mailbox(peer, rank_).*which;
    if (counter.load(std::memory_order_acquire) >= target) return true;
    Clock::time_point began = Clock::now();
    while (Clock::now() - began < spin_) {
      if (counter.load(std::memory_order_acquire) >= target) return true;
      // The system often wakes a rank on the core of the one that woke it. Spinning there would only hold the peer up.
      const int32_t cpu = publish_cpu();
      cpu && cpu == header(peer).cpu.load(std::memory_order_relaxed) ? std::this_thread::yield() : relax();
    }
    // Sequential consistency here and in `signal`: either the peer sees the flag, or this rank sees the count.
    std::atomic<uint32_t>& asleep = mailbox(rank_, peer).asleep;
    asleep = 1;
    uint64_t seen;
    while ((seen = counter) < target && Clock::now() - began < kPatience) sleep_while(counter, seen);
    asleep = 0;
    culprit = peer;
    return seen >= target;
  }

  int32_t publish_cpu() {
    const int32_t cpu = current_cpu();
    if (header(rank_).cpu.load(std::memory_order_relaxed) != cpu) header(rank_).cpu = cpu;
    return cpu;
  }

  void signal(int64_t peer, Counter Mailbox::*which) {
    Counter& counter = mailbox(rank_, peer).*which;
    ++counter;
    if (mailbox(peer, rank_).asleep) wake(counter);
  }

  // The slot's last readers may belong to another group.
  bool wait_for_slot() {
    for (auto [peer, round] : readers_[slot_]) {
      if (!wait(peer, &Mailbox::consumed, round)) return false;
    }
    readers_[slot_].clear();
    return true;
  }

  void post() {
    publish_cpu();
    if (first_round_) {
      Call& call = header(rank_).calls[slot_];
      call.length = call_.copy(call.text, kCallBytes);
      header(rank_).latest_slot = slot_;
    }
    char *begin = slot(rank_, slot_), *end = begin;
    for (Member& member : members_) {
      int64_t length = std::min(member.send.left, chunk_bytes_);
      member.mail = {slot_, end - begin, length, member.send.total, member.receive.total};
      if (member.same_as >= 0) {
        member.mail.offset = members_[member.same_as].mail.offset;
        member.send.left -= length;
      } else if (&member == own_ && reads_own_in_place_) {
        member.send.advance(length, [&](const char* from, int64_t) { own_term_ = from; });
      } else if (length > 0) {
        char* to = end;
        member.send.advance(length, [&](const char* from, int64_t bytes) {
          std::memcpy(to, from, bytes);
          to += bytes;
        });
        end += (length + kLine - 1) / kLine * kLine;
      }
      if (!is_live_peer(member)) continue;
      Mailbox& box = mailbox(rank_, member.rank);
      box.mail[(box.posted + 1) % 2] = member.mail;
      signal(member.rank, &Mailbox::posted);
      readers_[slot_].emplace_back(member.rank, box.posted);
    }
    slot_ ^= 1;
  }

  std::string_view call_of(int64_t rank) {
    if (rank == rank_) return call_;
    const Call& call = header(rank).calls[mail_from(rank).slot];
    return {call.text, size_t(call.length)};
  }

  Status check() {
    if (std::any_of(members_.begin(), members_.end(), [&](Member& m) { return call_of(m.rank) != call_; })) {
      heard.clear();
      for (Member& member : members_) heard.emplace_back(call_of(member.rank));
      return kDiverged;
    }
    for (Member& member : members_) {
      if (member.rank == rank_) continue;
      const Mail& mail = mail_from(member.rank);
      if (mail.sends != member.receive.total || mail.expects != member.send.total) {
        culprit = member.rank;
        return kWrongSize;
      }
    }
    return kDone;
  }

  void copy() {
    for (Member& member : members_) {
      if (!is_live_peer(member)) continue;
      const Mail& mail = mail_from(member.rank);
      const char* from = slot(member.rank, mail.slot) + mail.offset;
      member.receive.advance(mail.length, [&](char* to, int64_t bytes) {
        std::memcpy(to, from, bytes);
        from += bytes;
      });
    }
  }

  void reduce() {
    int64_t length = own_->mail.length, first = 0;
    if (length == 0) return;
    terms_.clear();
    for (Member& member : members_) {
      const Mail& mail = mail_from(member.rank);
      terms_.push_back(&member == own_ && reads_own_in_place_ ? own_term_ : slot(member.rank, mail.slot) + mail.offset);
      if (&member != own_) member.receive.left -= length;
    }
    own_->receive.advance(length / how_->term_size * how_->out_size, [&](char* out, int64_t bytes) {
      kernel_(how_, terms_.data(), terms_.size(), first, bytes / how_->out_size, out);
      first += bytes / how_->out_size;
    });
  }

  // Both ranks of a pair know when nothing is left in either direction, and drop out together.
  bool acknowledge() {
    bool more = false;
    for (Member& member : members_) {
      if (!is_live_peer(member)) continue;
      signal(member.rank, &Mailbox::consumed);
      member.active = member.send.left > 0 || member.receive.left > 0;
      more |= member.active;
    }
    return more;
  }

  const int64_t rank_, slot_bytes_, slots_offset_;
  std::vector<char*> segments_;
  Clock::duration spin_{};
  int64_t slot_ = 0;
  std::vector<std::pair<int64_t, uint64_t>> readers_[2];  // who reads each slot, and in which of the pair's rounds

  std::vector<Member> members_;
  Member* own_ = nullptr;
  std::string call_;
  og::ReduceKernel kernel_ = nullptr;
  const og::Reduction* how_ = nullptr;
  std::vector<const char*> terms_;
  bool reads_own_in_place_ = false;  // this rank's own term of a reduction, which then takes no turn through the slot
  const char* own_term_ = nullptr;
  int64_t chunk_bytes_ = 0;
  bool first_round_ = false, posted_ = false;
};

}  // namespace

OG_EXPORT int64_t og_comm_segment_bytes(int64_t world_size, int64_t slot_bytes) {
  return slots_offset(world_size) + 2 * slot_bytes;
}

OG_EXPORT void* og_comm_open(int64_t rank, int64_t world_size, int64_t slot_bytes) {
  return new Endpoint(rank, world_size, slot_bytes);
}

OG_EXPORT void og_comm_close(void* endpoint) { delete static_cast<Endpoint*>(endpoint); }

OG_EXPORT void og_comm_attach(void* endpoint, int64_t rank, char* segment, int64_t spin_ns) {
  static_cast<Endpoint*>(endpoint)->attach(rank, segment, spin_ns);
}

// Starts a collective, or with null `words` resumes the one that returned kWaiting.
OG_EXPORT int64_t og_comm_run(void* endpoint, const int64_t* words, const char* call, int64_t call_length) {
  if (words) static_cast<Endpoint*>(endpoint)->start(words, call, call_length);
  return static_cast<Endpoint*>(endpoint)->resume();
}

OG_EXPORT int64_t og_comm_culprit(void* endpoint) { return static_cast<Endpoint*>(endpoint)->culprit; }

OG_EXPORT const char* og_comm_heard(void* endpoint, int64_t member) {
  return static_cast<Endpoint*>(endpoint)->heard[member].c_str();
}

// How many rounds `owner` has posted to `peer`. It is waiting for the peer while this is more than the reverse.
OG_EXPORT int64_t og_comm_posted(void* endpoint, int64_t owner, int64_t peer) {
  return static_cast<Endpoint*>(endpoint)->mailbox(owner, peer).posted;
}

// Copies out the latest call of `rank`, which stays put only while that rank is waiting.
OG_EXPORT int64_t og_comm_latest_call(void* endpoint, int64_t rank, char* text) {
  Header& header = static_cast<Endpoint*>(endpoint)->header(rank);
  const Call& call = header.calls[header.latest_slot];
  int64_t length = call.length;
  std::memcpy(text, call.text, length);
  return length;
}

// Leaves this rank's last words in its segment.
OG_EXPORT void og_comm_write_note(void* endpoint, int64_t rank, const char* note, int64_t length) {
  Header& header = static_cast<Endpoint*>(endpoint)->header(rank);
  length = std::min(length, kNoteBytes - 1);
  std::memcpy(header.note, note, length);
  header.note_length = length;
}

OG_EXPORT const char* og_comm_read_note(void* endpoint, int64_t rank) {
  Header& header = static_cast<Endpoint*>(endpoint)->header(rank);
  return header.note_length ? header.note : nullptr;
}
