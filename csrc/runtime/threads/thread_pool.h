// Runs numbered tasks on the calling thread and a fixed set of others.
//
// A job ends when its tasks are done, not when every thread has turned up: a thread that the system
// has put aside for another process holds up at most the one task that it has in hand.
//
// Posting a job writes one cache line whatever the number of threads, and no line is written by
// more than a group of eight of them, unless they steal.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "runtime/threads/sleepers.h"

namespace ebbtide {

// Of so many things in a row, where the equal share of one of so many takers starts.
inline int share_start(int num_things, int taker, int num_takers) {
  return int(int64_t(num_things) * taker / num_takers);
}

// Both have an entry for each worker, or none.
struct WorkerPlaces {
  std::vector<std::vector<int>> cpus = {};  // that it may run on; any, if its list is empty
  std::vector<int> nodes = {};              // its memory node, whose workers must be neighbours
};

class ThreadPool {
 public:
  explicit ThreadPool(int num_threads, WorkerPlaces = {});
  ~ThreadPool();

  // Ends the other threads. Later jobs run on the caller alone.
  void close();

  int size() const { return int(shares_.size()); }
  // The first worker of each memory node, and then the size.
  std::span<const int> node_starts() const { return node_starts_; }

  // Moves the calling thread to worker 0's CPUs if it is elsewhere. It is not pinned there, because
  // every thread and process that it starts would inherit that.
  void move_caller() const;

  // Rises whenever the calling thread of a job ends a task. Any thread may read it.
  uint64_t progress() const { return progress_.load(std::memory_order_relaxed); }

  // A request, from any thread, that the steps which run here give up. It holds until it is unset.
  bool interrupted() const { return interrupted_.load(std::memory_order_relaxed); }
  void set_interrupted(bool value) { interrupted_ = value; }

  // Calls `task(index, worker)` for each index below `num_tasks`; the caller is worker 0. Worker w
  // starts on the w-th equal share of the indices, in order, and then takes from the ends of the
  // others' shares, nearest first. With fewer tasks than threads, only that many workers take part.
  // Tasks must not throw. Callers on several threads take turns.
  template <class Task>
  void run(int num_tasks, const Task& task) {
    run_tasks(num_tasks, &task, [](const void* context, int index, int worker) {
      (*static_cast<const Task*>(context))(index, worker);
    });
  }

 private:
  using Trampoline = void (*)(const void* context, int index, int worker);

  struct alignas(8) Job {
    uint32_t number;
    int num_tasks;

    bool operator==(const Job&) const = default;
  };

  // What has been taken from the two ends of a share. One that still has an earlier job's number is
  // untouched, so nobody has to prepare it.
  struct alignas(8) Taken {
    uint32_t job;
    uint16_t front;
    uint16_t back;
  };

  struct alignas(kLinePairBytes) Share {
    std::atomic<Taken> taken = Taken{};
  };

  // Neighbouring workers of one node.
  struct Group {
    int first = 0;
    int end = 0;
    std::vector<int> victims;  // all the groups, in the order in which this one steals from them
    alignas(kLinePairBytes) std::atomic<uint32_t> num_done = 0;     // by its workers, in all jobs
    alignas(kLinePairBytes) std::atomic<uint32_t> drained_job = 0;  // its shares have none of that
  };

  void form_groups();
  void run_tasks(int num_tasks, const void* context, Trampoline);
  void run_job(int num_tasks);
  void serve(int worker);
  void work(Job, int worker);
  void drain(Job, int share, int worker);
  std::optional<int> take(Job, int share, bool from_front);
  bool has_tasks_left(Job) const;
  bool is_finished() const;
  int num_takers(Job job) const { return std::min(job.num_tasks, size()); }
  void note_progress() { progress_.store(progress() + 1, std::memory_order_relaxed); }

  WorkerPlaces places_;
  std::vector<int> node_starts_;
  std::vector<Share> shares_;
  std::vector<Group> groups_;
  std::vector<int> group_of_;  // by worker
  std::vector<std::thread> threads_;
  std::atomic<bool> interrupted_ = false;
  std::atomic<bool> stopping_ = false;
  Sleepers idle_workers_;
  Sleepers waiting_caller_{1};

  alignas(kLinePairBytes) std::atomic<Job> posted_ = Job{};
  std::atomic<uint32_t> num_posted_ = 0;  // tasks, in all jobs
  // Read only with a task in hand, which is what keeps them from changing.
  const void* context_ = nullptr;
  Trampoline trampoline_ = nullptr;
  int first_index_ = 0;

  alignas(kLinePairBytes) std::mutex caller_mutex_;
  std::atomic<uint64_t> progress_ = 0;
};

}  // namespace ebbtide
