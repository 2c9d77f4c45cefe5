// A persistent team of threads that all run the same function and meet at barriers.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace outrider {

constexpr size_t kCacheLine = 64;

// Memory that grows on demand and keeps nothing when it does.
class Scratch {
 public:
  bool holds(size_t bytes) const { return bytes <= lines_.size() * kCacheLine; }
  void* reserve(size_t bytes);

 private:
  struct alignas(kCacheLine) Line {
    std::byte bytes[kCacheLine];
  };
  std::vector<Line> lines_;
};

class Team;

// One thread's view of the team. Every worker must make the same sequence of collective calls:
// `split`, `deal` and `shared_scratch`.
class alignas(kCacheLine) Worker {
 public:
  int team_size() const;

  // Runs body(i) for each i below `count`, then waits for the team. A worker takes one contiguous
  // range, which keeps its prefetches useful, and then helps its neighbours finish theirs.
  template <class Body>
  void split(int count, Body&& body) {
    for (int neighbour = 0; neighbour <= kNeighboursHelped; ++neighbour) {
      for (int item; (item = claim_from_range(neighbour, count)) >= 0;) body(item);
    }
    finish_phase();
  }

  // Like `split`, for items of uneven cost: they are handed out one at a time, in order.
  template <class Body>
  void deal(int count, Body&& body) {
    for (int item; (item = claim_from_deck()) < count;) body(item);
    finish_phase();
  }

  void* own_scratch(size_t bytes) { return scratch_.reserve(bytes); }
  void* shared_scratch(size_t bytes);

 private:
  friend class Team;

  // Each neighbour polled costs a cache miss, which a large team would pay in every phase.
  static constexpr int kNeighboursHelped = 3;

  int claim_from_range(int neighbour, int count);
  int claim_from_deck();
  void finish_phase();

  Team* team_ = nullptr;
  int index_ = 0;
  int parity_ = 0;
  Scratch scratch_;
  // Phases alternate between two counters, so one can be reset while the other is in use.
  alignas(kCacheLine) std::atomic<int> claimed_[2] = {0, 0};
};

class Team {
 public:
  explicit Team(int size);
  ~Team();

  int size() const { return size_; }

  // Runs `job` on every worker. The caller is worker 0.
  void run(const std::function<void(Worker&)>& job);

 private:
  friend class Worker;

  void serve(Worker& worker);
  void stop();
  void barrier();

  const int size_;
  std::unique_ptr<Worker[]> workers_;
  std::vector<std::thread> threads_;
  std::mutex one_job_at_a_time_;
  const std::function<void(Worker&)>* job_ = nullptr;  // null tells the threads to exit
  Scratch scratch_;
  alignas(kCacheLine) std::atomic<uint32_t> jobs_posted_ = 0;
  alignas(kCacheLine) std::atomic<int> arrived_ = 0;
  alignas(kCacheLine) std::atomic<uint32_t> barriers_passed_ = 0;
};

}  // namespace outrider
