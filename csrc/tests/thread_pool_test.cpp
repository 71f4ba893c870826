// The thread pool under quick successions of jobs, sleeps, rival callers and interruption.
#include "runtime/threads/thread_pool.h"

#include <sched.h>

#include <array>
#include <latch>
#include <map>

#include "runtime/ops/cells.h"
#include "runtime/workers.h"
#include "tests/harness.h"

using namespace ebbtide;

// The counts are plain, so that ThreadSanitizer sees it if a job's ends are not barriers.
static void run_jobs(ThreadPool& pool, int num_jobs) {
  for (int job = 0; job < num_jobs; ++job) {
    std::vector<int> runs(job % 23 * (job % 7 == 0 ? pool.size() / 3 + 1 : 1));
    pool.run(int(runs.size()), [&](int index, int worker) {
      CHECK(worker >= 0 && worker < pool.size());
      ++runs[index];
      if (job % 400 == 0 && worker > 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    });
    for (const int count : runs) CHECK(count == 1);
    if (job % 300 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

static void every_task_runs_once() {
  for (const int num_threads : {1, 2, 5, 19, 128}) {
    std::vector<int> nodes(num_threads);
    for (int worker = 0; worker < num_threads; ++worker) nodes[worker] = 3 * worker / num_threads;
    ThreadPool pool(num_threads, {.nodes = nodes});
    std::thread rival([&] { run_jobs(pool, 1000); });
    run_jobs(pool, 3000);
    rival.join();
    pool.close();
    run_jobs(pool, 30);
  }
}

static void a_job_may_have_more_tasks_than_a_share_counts() {
  ThreadPool pool(2);
  std::vector<int> runs(300'000);
  pool.run(int(runs.size()), [&](int index, int) { ++runs[index]; });
  CHECK(std::ranges::count(runs, 1) == int(runs.size()));
}

// No task ends before all have begun, so each needs a thread of its own.
static void a_job_gets_as_many_threads_as_it_has_tasks_and_no_others() {
  ThreadPool pool(128);
  for (const int num_tasks : {128, 2, 70, 128, 9}) {
    std::this_thread::sleep_for(std::chrono::milliseconds(30));
    std::latch begun(num_tasks);
    pool.run(num_tasks, [&](int, int worker) {
      CHECK(worker < num_tasks);
      begun.arrive_and_wait();
    });
  }
}

// All but worker 5 are held in their first task, until it has done all the others.
static void a_worker_steals_from_its_own_node_first() {
  ThreadPool pool(6, {.nodes = {0, 0, 0, 1, 1, 1}});
  std::latch held(6), done(1);
  std::vector<int> shares;
  pool.run(12, [&](int index, int worker) {
    if (index % 2 == 0) held.arrive_and_wait();
    if (worker != 5) return done.wait();
    shares.push_back(index / 2);
    if (shares.size() == 7) done.count_down();
  });
  for (int turn = 0; turn < 7; ++turn) CHECK((shares[turn] >= 3) == (turn < 4));
}

static void workers_are_pinned_and_the_caller_stays_free() {
  const auto allowed_cpus = [] {
    cpu_set_t allowed;
    CHECK(sched_getaffinity(0, sizeof allowed, &allowed) == 0);
    return CPU_COUNT(&allowed);
  };
  const int cpu = sched_getcpu(), all = allowed_cpus(), missing = 8000;
  ThreadPool pool(4, {.cpus = {{missing}, {cpu}, {}, {missing}}});
  pool.move_caller();
  std::latch begun(4);
  pool.run(4, [&](int, int worker) {
    begun.arrive_and_wait();
    CHECK(allowed_cpus() == (worker == 1 ? 1 : all));
  });
}

static void a_stuck_worker_holds_only_its_task() {
  ThreadPool pool(2);
  std::atomic<int> done = 0;
  pool.run(10, [&](int index, int) {
    // Task 5 opens the second share, and can end only if the rest of that share is taken over.
    while (index == 5 && done < 9) std::this_thread::yield();
    ++done;
  });
  CHECK(done == 10);
  CHECK(pool.progress() > 0);
}

static void an_interruption_skips_every_later_task() {
  ThreadPool pool(2);
  const Kernels none = {};
  Workers workers(none, pool);
  std::atomic<int> done = 0;
  const auto task = [&](int, int) {
    pool.set_interrupted(true);
    ++done;
  };
  workers.run(1000, task);
  pool.set_interrupted(false);
  workers.run(1000, task);
  CHECK(workers.stopped() && done <= pool.size());
}

// The parts are plain, so that ThreadSanitizer sees it if the counter does not order them.
static void the_task_that_ends_a_result_sees_all_its_parts() {
  ThreadPool pool(128);
  const Kernels none = {};
  Workers workers(none, pool);
  for (int job = 1; job < 200; ++job) {
    const int num_parts = 1 + job % 9;
    std::vector<int> parts(job * num_parts), sums(job);
    const std::span<PartCounter> counters = workers.counters(job);
    workers.run(job * num_parts, [&](int task, int) {
      const int result = task % job;
      parts[task] = 1;
      if (!counters[result].completes(1, num_parts)) return;
      for (int part = 0; part < num_parts; ++part) sums[result] += parts[part * job + result];
    });
    CHECK(std::ranges::count(sums, num_parts) == job);
  }
}

static void each_slice_goes_once_to_a_worker_of_its_node_and_none_has_much_more() {
  std::mt19937 random(0);
  const auto up_to = [&](int most) { return 1 + int(random() % most); };
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<int> node_starts = {0};
    for (int left = up_to(4); left > 0; --left)
      node_starts.push_back(node_starts.back() + up_to(32));
    const int num_workers = node_starts.back();
    std::vector<Grid> grids(up_to(5));
    std::map<std::array<int, 4>, int> takers;
    int num_slices = 0;
    for (Grid& grid : grids) {
      const int num_panels = up_to(trial % 2 ? 200 : 4), end = up_to(num_panels);
      grid = {num_panels, up_to(end) - 1, end, up_to(2), 1000 + up_to(9000), up_to(7)};
      num_slices += grid.num_cells() * grid.num_slices;
    }
    const Cells cells(grids, node_starts);
    const int num_takers = std::min(num_workers, num_slices);
    std::vector<double> costs(num_takers);
    for (int task = 0; task < cells.num_tasks(); ++task) {
      const int worker = task / (cells.num_tasks() / num_takers);
      const auto node_end = std::ranges::upper_bound(node_starts, worker);
      cells.for_each_cell(task, [&](const Cell& cell, const Cell&) {
        const Grid& grid = grids[cell.grid];
        CHECK(cell.panel >= grid.first_panel && cell.panel < grid.end_panel);
        CHECK(cell.block < grid.num_blocks && cell.end_slice <= grid.num_slices);
        CHECK(num_takers < num_workers ||
              (cell.panel >= grid.num_panels * node_end[-1] / num_workers &&
               cell.panel < grid.num_panels * node_end[0] / num_workers));
        for (int slice = cell.first_slice; slice < cell.end_slice; ++slice) {
          CHECK(takers.insert({{cell.grid, cell.panel, cell.block, slice}, worker}).second);
          costs[worker] += double(grid.cell_cost) / grid.num_slices;
        }
      });
    }
    CHECK(int(takers.size()) == num_slices);
    double largest_slice = 0;
    for (const Grid& grid : grids) {
      largest_slice = std::max(largest_slice, double(grid.cell_cost) / grid.num_slices);
    }
    const auto [least, most] = std::ranges::minmax(costs);
    CHECK(node_starts.size() > 2 || most - least <= 2 * largest_slice + 4);
  }
}

int main() {
  every_task_runs_once();
  a_job_may_have_more_tasks_than_a_share_counts();
  a_job_gets_as_many_threads_as_it_has_tasks_and_no_others();
  a_worker_steals_from_its_own_node_first();
  workers_are_pinned_and_the_caller_stays_free();
  a_stuck_worker_holds_only_its_task();
  an_interruption_skips_every_later_task();
  the_task_that_ends_a_result_sees_all_its_parts();
  each_slice_goes_once_to_a_worker_of_its_node_and_none_has_much_more();
}
