#include "runtime/threads/thread_pool.h"

#include <chrono>
#include <numeric>
#include <stdexcept>

#include "runtime/threads/this_thread.h"

namespace ebbtide {
namespace {

// Long enough to bridge the gaps within a step, and short enough to leave the core to the HTTP
// process between steps.
constexpr auto kSpinTime = std::chrono::microseconds(80);
// Workers that report to one counter. As many cores share a cache on AMD's servers.
constexpr int kGroupSize = 8;
// A system call each. The woken wake as many again, so 128 threads are up after four rounds.
constexpr int kWakesPerThread = 4;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Returns false if the time ran out.
template <class Condition>
bool spin_until(const Condition& holds) {
  if (holds()) return true;
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int spin = 0; spin < 8; ++spin) {
      if (holds()) return true;
      relax();
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

int rounds_to_wake(int num_threads) {
  int rounds = 1;
  for (int awake = 1 + kWakesPerThread; awake < num_threads; awake *= kWakesPerThread) ++rounds;
  return rounds;
}

std::vector<int> starts_of_nodes(const std::vector<int>& nodes, int num_threads) {
  std::vector<int> starts = {0};
  for (int worker = 1; worker < int(nodes.size()); ++worker) {
    if (nodes[worker] == nodes[worker - 1]) continue;
    if (std::count(nodes.begin(), nodes.begin() + worker, nodes[worker]) > 0) {
      throw std::invalid_argument("the workers of a memory node must be neighbours");
    }
    starts.push_back(worker);
  }
  starts.push_back(num_threads);
  return starts;
}

int checked_size(int num_threads, const WorkerPlaces& places) {
  if (num_threads < 1) throw std::invalid_argument("a thread pool needs at least one thread");
  for (const int size : {int(places.cpus.size()), int(places.nodes.size())}) {
    if (size != 0 && size != num_threads) {
      throw std::invalid_argument("a thread pool needs CPUs and a node for each thread, or none");
    }
  }
  return num_threads;
}

}  // namespace

ThreadPool::ThreadPool(int num_threads, WorkerPlaces places)
    : places_(std::move(places)),
      node_starts_(starts_of_nodes(places_.nodes, checked_size(num_threads, places_))),
      shares_(num_threads),
      idle_workers_(num_threads) {
  places_.cpus.resize(num_threads);
  form_groups();
  try {
    for (int worker = 1; worker < num_threads; ++worker) {
      threads_.emplace_back([this, worker] { serve(worker); });
    }
  } catch (...) {
    close();
    throw;
  }
}

ThreadPool::~ThreadPool() { close(); }

void ThreadPool::form_groups() {
  std::vector<int> starts, nodes;
  for (size_t node = 0; node + 1 < node_starts_.size(); ++node) {
    for (int first = node_starts_[node]; first < node_starts_[node + 1]; first += kGroupSize) {
      starts.push_back(first);
      nodes.push_back(int(node));
    }
  }
  groups_ = std::vector<Group>(starts.size());
  starts.push_back(size());
  for (int index = 0; index < int(groups_.size()); ++index) {
    Group& group = groups_[index];
    group.first = starts[index];
    group.end = starts[index + 1];
    group_of_.resize(group.end, index);
    group.victims.resize(groups_.size());
    std::iota(group.victims.begin(), group.victims.end(), 0);
    std::ranges::rotate(group.victims, group.victims.begin() + index);
    std::ranges::stable_partition(group.victims,
                                  [&](int other) { return nodes[other] == nodes[index]; });
  }
}

void ThreadPool::close() {
  std::lock_guard lock(caller_mutex_);
  stopping_ = true;
  idle_workers_.wake(size(), size());
  for (std::thread& thread : threads_) thread.join();
  threads_.clear();
}

void ThreadPool::move_caller() const { this_thread::move_to(places_.cpus[0]); }

void ThreadPool::run_tasks(int num_tasks, const void* context, Trampoline trampoline) {
  std::lock_guard lock(caller_mutex_);
  if (num_tasks <= 1 || threads_.empty()) {
    for (int index = 0; index < num_tasks; ++index) {
      trampoline(context, index, 0);
      note_progress();
    }
    return;
  }
  const int64_t most = int64_t(UINT16_MAX) * size();  // what `Taken` can count
  for (int64_t first = 0; first < num_tasks; first += most) {
    context_ = context;
    trampoline_ = trampoline;
    first_index_ = int(first);
    run_job(int(std::min(most, num_tasks - first)));
  }
}

void ThreadPool::run_job(int num_tasks) {
  Job job = {posted_.load(std::memory_order_relaxed).number + 1, num_tasks};
  if (job.number == 0) {  // the numbers start again, and an old one must not pass for a new one
    for (Share& share : shares_) share.taken = Taken{};
    for (Group& group : groups_) group.drained_job = 0;
    job.number = 1;
  }
  num_posted_.store(num_posted_ + num_tasks, std::memory_order_relaxed);
  posted_ = job;
  // Where threads outnumber the free cores, the woken queue for one, and more would only join them.
  idle_workers_.wake(num_takers(job), kWakesPerThread - idle_workers_.num_waking());
  work(job, 0);
  const auto finished = [this] { return is_finished(); };
  if (spin_until(finished)) return;
  while (!finished()) waiting_caller_.sleep_unless(0, finished);
}

void ThreadPool::serve(int worker) {
  this_thread::pin(places_.cpus[worker]);
  this_thread::wait_for_free_cores();
  const int spin_rounds = rounds_to_wake(size());
  Job job = {};
  const auto is_wanted = [&] {
    const Job posted = posted_;
    if (posted == job) return stopping_.load();
    job = posted;
    return worker < num_takers(job) || stopping_;
  };
  // A larger pool takes longer to wake, and so spins longer, unless others are waiting for a core.
  const auto spin = [&] {
    for (int round = 0; round < spin_rounds; ++round) {
      if (spin_until(is_wanted)) return true;
      if (idle_workers_.num_waking() > 0) break;
    }
    return false;
  };
  bool owes_wakes = false;
  while (true) {
    if (!spin()) {
      owes_wakes = idle_workers_.sleep_unless(worker, [&] { return posted_ != job || stopping_; });
      continue;
    }
    if (stopping_) return;
    if (owes_wakes && has_tasks_left(job)) {
      idle_workers_.wake(num_takers(job), kWakesPerThread);
      owes_wakes = false;
    }
    work(job, worker);
  }
}

void ThreadPool::work(Job job, int worker) {
  drain(job, worker, worker);
  for (const int index : groups_[group_of_[worker]].victims) {
    Group& group = groups_[index];
    const int count = std::min(group.end, num_takers(job)) - group.first;
    if (count <= 0 || group.drained_job.load(std::memory_order_relaxed) == job.number) continue;
    for (int offset = 1; offset <= count; ++offset) {
      if (posted_.load(std::memory_order_relaxed) != job) return;
      drain(job, group.first + (worker + offset) % count, worker);
    }
    group.drained_job.store(job.number, std::memory_order_relaxed);
  }
}

void ThreadPool::drain(Job job, int share, int worker) {
  int num_done = 0;
  while (const std::optional<int> index = take(job, share, share == worker)) {
    trampoline_(context_, first_index_ + *index, worker);
    ++num_done;
    if (worker == 0) note_progress();
  }
  if (num_done == 0) return;
  groups_[group_of_[worker]].num_done += num_done;
  if (waiting_caller_.is_asleep(0) && is_finished()) waiting_caller_.wake(1, 1);
}

std::optional<int> ThreadPool::take(Job job, int share, bool from_front) {
  const int first = share_start(job.num_tasks, share, num_takers(job));
  const int end = share_start(job.num_tasks, share + 1, num_takers(job));
  std::atomic<Taken>& taken = shares_[share].taken;
  Taken seen = taken;
  while (true) {
    Taken next = seen;
    if (seen.job != job.number) {
      if (posted_ != job) return std::nullopt;  // the number may be that of a later job
      next = {job.number, 0, 0};
    }
    if (first + next.front == end - next.back) return std::nullopt;
    const int index = from_front ? first + next.front++ : end - ++next.back;
    if (taken.compare_exchange_weak(seen, next)) return index;
  }
}

bool ThreadPool::has_tasks_left(Job job) const {
  return std::ranges::any_of(groups_, [&](const Group& group) {
    return group.first < num_takers(job) && group.drained_job != job.number;
  });
}

bool ThreadPool::is_finished() const {
  uint32_t num_done = 0;
  for (const Group& group : groups_) num_done += group.num_done;
  return num_done == num_posted_;
}

}  // namespace ebbtide
