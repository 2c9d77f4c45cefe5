#include "team.h"

#include <chrono>

namespace outrider {
namespace {

// Python needs a fraction of this between two steps, so a busy engine never pays for a wake-up
// and an idle one uses no processor time.
constexpr auto kPatience = std::chrono::milliseconds(2);

// A few microseconds. A longer wait may mean that the thread awaited needs this very core.
constexpr int kSpinsBeforeYielding = 256;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

void await_change(const std::atomic<uint32_t>& counter, uint32_t seen) {
  const auto changed = [&] { return counter.load(std::memory_order_acquire) != seen; };
  for (int spin = 0; spin < kSpinsBeforeYielding; ++spin) {
    if (changed()) return;
    relax();
  }
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (!changed()) {
    if (std::chrono::steady_clock::now() > deadline) return counter.wait(seen);
    std::this_thread::yield();
  }
}

void announce(std::atomic<uint32_t>& counter) {
  counter.fetch_add(1);
  counter.notify_all();
}

}  // namespace

void* Scratch::reserve(size_t bytes) {
  if (!holds(bytes)) lines_ = std::vector<Line>(2 * bytes / kCacheLine + 1);
  return lines_.data();
}

int Worker::team_size() const { return team_->size_; }

void* Worker::shared_scratch(size_t bytes) {
  if (!team_->scratch_.holds(bytes)) {
    team_->barrier();  // everyone has seen that it is too small
    if (index_ == 0) team_->scratch_.reserve(bytes);
    team_->barrier();
  }
  return team_->scratch_.reserve(bytes);
}

int Worker::claim_from_range(int neighbour, int count) {
  const int size = team_->size_;
  if (neighbour >= size) return -1;
  const int64_t owner = (index_ + neighbour) % size;
  const int64_t begin = owner * count / size, end = (owner + 1) * count / size;
  const int taken =
      team_->workers_[owner].claimed_[parity_].fetch_add(1, std::memory_order_relaxed);
  return begin + taken < end ? begin + taken : -1;
}

int Worker::claim_from_deck() {
  return team_->workers_[0].claimed_[parity_].fetch_add(1, std::memory_order_relaxed);
}

void Worker::finish_phase() {
  parity_ ^= 1;
  claimed_[parity_].store(0, std::memory_order_relaxed);
  team_->barrier();
}

Team::Team(int size) : size_(size), workers_(new Worker[size]) {
  for (int index = 0; index < size; ++index) {
    workers_[index].team_ = this;
    workers_[index].index_ = index;
  }
  try {
    for (int index = 1; index < size; ++index) {
      threads_.emplace_back([this, index] { serve(workers_[index]); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

Team::~Team() { stop(); }

void Team::stop() {
  job_ = nullptr;
  announce(jobs_posted_);
  for (std::thread& thread : threads_) thread.join();
}

void Team::run(const std::function<void(Worker&)>& job) {
  const std::lock_guard lock(one_job_at_a_time_);
  job_ = &job;
  announce(jobs_posted_);
  job(workers_[0]);
  barrier();
}

void Team::serve(Worker& worker) {
  for (uint32_t jobs_done = 0;; ++jobs_done) {
    await_change(jobs_posted_, jobs_done);
    if (job_ == nullptr) return;
    (*job_)(worker);
    barrier();
  }
}

void Team::barrier() {
  if (size_ == 1) return;
  const uint32_t passed = barriers_passed_.load(std::memory_order_relaxed);
  if (arrived_.fetch_add(1, std::memory_order_acq_rel) + 1 < size_) {
    return await_change(barriers_passed_, passed);
  }
  arrived_.store(0, std::memory_order_relaxed);
  announce(barriers_passed_);
}

}  // namespace outrider
