#include "team.h"

#ifdef __linux__
#include <sched.h>
#endif

#include <algorithm>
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

// Keeps this thread on some processors for a while. If the system refuses, only speed is lost.
class Pin {
 public:
#ifdef __linux__
  explicit Pin(const Cpus* cpus) {
    if (!cpus || sched_getaffinity(0, sizeof before_, &before_) != 0) return;
    cpu_set_t wanted{};
    for (const int cpu : *cpus) CPU_SET(cpu, &wanted);
    is_held_ = sched_setaffinity(0, sizeof wanted, &wanted) == 0;
  }

  ~Pin() {
    if (is_held_) sched_setaffinity(0, sizeof before_, &before_);
  }

 private:
  cpu_set_t before_;
  bool is_held_ = false;
#else
  explicit Pin(const Cpus*) {}
#endif
};

// Phases wrap around.
int32_t phases_since(uint32_t phase, uint64_t word) {
  return int32_t(uint32_t(word >> 32) - phase);
}

}  // namespace

void* Scratch::reserve(size_t bytes) {
  if (!holds(bytes)) lines_ = std::vector<Line>(2 * bytes / kCacheLine + 1);
  return lines_.data();
}

int PhaseCounter::add(uint32_t phase, int amount, int limit) {
  for (uint64_t word = word_.load(std::memory_order_relaxed);;) {
    const int32_t later = phases_since(phase, word);
    const int count = later == 0 ? int(uint32_t(word)) : 0;
    if (later > 0 || count >= limit) return -1;
    if (word_.compare_exchange_weak(word, uint64_t(phase) << 32 | (count + amount))) return count;
  }
}

bool PhaseCounter::has_reached(uint32_t phase, int limit) const {
  const uint64_t word = word_.load();
  const int32_t later = phases_since(phase, word);
  return later > 0 || (later == 0 && int(uint32_t(word)) >= limit);
}

template <class Condition>
void Team::await(Condition&& is_met) {
  for (int spin = 0; spin < kSpinsBeforeYielding; ++spin) {
    if (is_met()) return;
    relax();
  }
  for (const auto deadline = std::chrono::steady_clock::now() + kPatience; !is_met();) {
    if (std::chrono::steady_clock::now() < deadline) {
      std::this_thread::yield();
      continue;
    }
    ++sleepers_;
    if (const uint32_t rung = bell_.load(); !is_met()) bell_.wait(rung);
    --sleepers_;
  }
}

void Team::wake() {
  if (sleepers_.load() == 0) return;
  ++bell_;
  bell_.notify_all();
}

int Worker::team_size() const { return size_; }

void* Worker::shared_scratch(size_t bytes) {
  await_phase();  // so nobody is using it
  if (team_->shared_bytes_.load() < bytes) {
    const std::lock_guard lock(team_->growing_);
    team_->shared_ = team_->scratch_.reserve(bytes);
    team_->shared_bytes_ = std::max(bytes, team_->shared_bytes_.load());
  }
  return team_->shared_;
}

void Worker::begin_phase(int count) {
  await_phase();
  ++phase_, items_ = count, finished_ = 0;
}

// For items and not for workers, so one that comes late passes through.
void Worker::await_phase() {
  if (finished_ > 0 && size_ > 1) {
    team_->finished_.add(phase_, finished_, items_);
    team_->wake();
  }
  if (finished_ < items_)
    team_->await([&] { return team_->finished_.has_reached(phase_, items_); });
  items_ = finished_ = 0;
}

int Worker::claim_from_range(int neighbour) {
  const int64_t owner = (index_ + neighbour) % size_;
  const int begin = owner * items_ / size_, end = (owner + 1) * items_ / size_;
  const int taken = team_->workers_[owner].claimed_.add(phase_, 1, end - begin);
  return taken < 0 ? -1 : begin + taken;
}

int Worker::claim_from_deck() { return team_->workers_[0].claimed_.add(phase_, 1, items_); }

bool Worker::is_present(int neighbour) const {
  const Worker& other = team_->workers_[(index_ + neighbour) % size_];
  return other.joined_at_.load(std::memory_order_relaxed) ==
         joined_at_.load(std::memory_order_relaxed);
}

Team::Team(int size, std::vector<Cpus> nodes)
    : size_(size), nodes_(std::move(nodes)), workers_(new Worker[size]) {
  for (int index = 0; index < size; ++index) {
    Worker& worker = workers_[index];
    worker.team_ = this, worker.index_ = index, worker.size_ = size;
  }
  try {
    for (int index = 1; index < size; ++index) {
      threads_.emplace_back([this, index] {
        const Pin pin(cpus_of(index));
        work(workers_[index]);
      });
    }
  } catch (...) {
    stop();
    throw;
  }
}

Team::~Team() { stop(); }

const Cpus* Team::cpus_of(int worker) const {
  return nodes_.empty() ? nullptr : &nodes_[worker * nodes_.size() / size_];
}

void Team::stop() {
  gate_ = Gate{0, Gate::kStop, 0};
  wake();
  for (std::thread& thread : threads_) thread.join();
}

void Team::run(size_t count, const Job& job) {
  const std::lock_guard lock(one_job_at_a_time_);
  const Pin pin(cpus_of(0));  // not for good, as the caller's new threads and processes inherit it
  job_ = &job;
  for (first_op_ = 0; first_op_ < count; first_op_ += ops_) {
    ops_ = std::min<size_t>(count - first_op_, Gate::kMostOps);
    gate_ = Gate{gate_.load().phase + 1, 0, 0};
    wake();
    work(workers_[0]);
  }
}

void Team::work(Worker& worker) {
  const bool is_caller = worker.index_ == 0;
  // An op is known by the phase before it. A worker that has left one has nothing more to do there.
  for (uint32_t left = worker.joined_at_;; left = worker.joined_at_) {
    Gate gate;
    await([&] {
      gate = gate_.load();
      return gate.op == Gate::kIdle ? is_caller : gate.op == Gate::kStop || gate.phase != left;
    });
    if (gate.op >= Gate::kStop) return;
    take_part(worker, gate);
  }
}

void Team::take_part(Worker& worker, Gate gate) {
  if (!gate_.compare_exchange_strong(gate, Gate{gate.phase, gate.op, gate.inside + 1u})) return;
  worker.joined_at_.store(worker.phase_ = gate.phase, std::memory_order_relaxed);
  worker.items_ = worker.finished_ = 0;
  (*job_)(first_op_ + gate.op, worker);
  const Gate next{worker.phase_ + 1, gate.op + 1u < ops_ ? gate.op + 1u : Gate::kIdle, 0};
  gate = gate_.load();
  while (!gate_.compare_exchange_weak(
      gate, gate.inside > 1 ? Gate{gate.phase, gate.op, gate.inside - 1u} : next)) {
  }
  if (gate.inside == 1) wake();
}

}  // namespace outrider
