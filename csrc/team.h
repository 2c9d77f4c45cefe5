// A persistent team of threads that run a list of ops together.
//
// No thread is needed for an op. One that is not running, because other programs have its core,
// holds the rest up only if it was stopped in the middle of one.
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

using Cpus = std::vector<int>;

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

// A count that starts from 0 in each phase, with nobody having to reset it.
class PhaseCounter {
 public:
  // Adds `amount` and returns the count before, or -1 if that has reached `limit` already.
  int add(uint32_t phase, int amount, int limit);
  bool has_reached(uint32_t phase, int limit) const;

 private:
  std::atomic<uint64_t> word_ = 0;  // the phase, and then the count
};

class Team;

// One thread's view of the team. Within an op, every worker must make the same sequence of
// collective calls: `split`, `deal` and `shared_scratch`. Each waits until all the items of the one
// before it are done, so only an item's body may read what other items have written.
class alignas(kCacheLine) Worker {
 public:
  int team_size() const;

  // Runs body(i) for its share of the i below `count`. A worker takes one contiguous range, which
  // keeps its prefetches useful, and then helps its neighbours, and stands in for absent ones.
  template <class Body>
  void split(int count, Body&& body) {
    begin_phase(count);
    for (int neighbour = 0, present = 0; neighbour < size_ && present <= kNeighboursHelped;
         ++neighbour) {
      for (int item; (item = claim_from_range(neighbour)) >= 0; ++finished_) body(item);
      present += is_present(neighbour);
    }
  }

  // Like `split`, for items of uneven cost: they are handed out one at a time, in order.
  template <class Body>
  void deal(int count, Body&& body) {
    begin_phase(count);
    for (int item; (item = claim_from_deck()) >= 0; ++finished_) body(item);
  }

  void* own_scratch(size_t bytes) { return scratch_.reserve(bytes); }
  void* shared_scratch(size_t bytes);

 private:
  friend class Team;

  // Each neighbour polled costs a cache miss, which a large team would pay in every phase.
  static constexpr int kNeighboursHelped = 3;

  void begin_phase(int count);
  void await_phase();
  int claim_from_range(int neighbour);
  int claim_from_deck();
  bool is_present(int neighbour) const;

  Team* team_ = nullptr;
  int index_ = 0, size_ = 1;
  uint32_t phase_ = 0;            // counted over the team's life
  int items_ = 0, finished_ = 0;  // of the phase: all of them, and this worker's
  Scratch scratch_;
  alignas(kCacheLine) PhaseCounter claimed_;
  std::atomic<uint32_t> joined_at_ = 0;  // the phase before the op that it is in
};

class Team {
 public:
  // The workers are divided among the NUMA nodes in order, and keep to their node's processors.
  explicit Team(int size, std::vector<Cpus> nodes = {});
  ~Team();

  int size() const { return size_; }

  using Job = std::function<void(size_t op, Worker&)>;

  // Runs the ops below `count` in order, each on the workers that come in time for it. The caller
  // is worker 0.
  void run(size_t count, const Job& job);

 private:
  friend class Worker;

  // Which op is open, and how many workers are in it. The last to leave opens the next.
  struct Gate {
    static constexpr uint32_t kIdle = (1 << 21) - 1, kStop = kIdle - 1, kMostOps = kStop - 1;

    uint32_t phase;  // the last one before the op
    uint32_t op : 21;
    uint32_t inside : 11;
  };

  void work(Worker& worker);
  void take_part(Worker& worker, Gate gate);
  const Cpus* cpus_of(int worker) const;
  void stop();
  template <class Condition>
  void await(Condition&& is_met);
  void wake();

  const int size_;
  const std::vector<Cpus> nodes_;
  std::unique_ptr<Worker[]> workers_;
  std::vector<std::thread> threads_;
  std::mutex one_job_at_a_time_, growing_;
  const Job* job_ = nullptr;
  size_t first_op_ = 0, ops_ = 0;
  Scratch scratch_;
  std::atomic<void*> shared_ = nullptr;
  std::atomic<size_t> shared_bytes_ = 0;
  alignas(kCacheLine) std::atomic<Gate> gate_ = Gate{0, Gate::kIdle, 0};
  alignas(kCacheLine) PhaseCounter finished_;
  alignas(kCacheLine) std::atomic<int> sleepers_ = 0;
  std::atomic<uint32_t> bell_ = 0;
};

}  // namespace outrider
