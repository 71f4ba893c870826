#include <sched.h>

#include <algorithm>

#include "runtime/threads/this_thread.h"

namespace ebbtide::this_thread {
namespace {

// One `cpu_set_t` has room for 1,024 CPUs, and Linux is built for up to 8,192.
struct CpuMask {
  cpu_set_t sets[8] = {};
};

}  // namespace

void pin(std::span<const int> cpus) {
  if (cpus.empty()) return;
  CpuMask mask;
  for (const int cpu : cpus) CPU_SET_S(cpu, sizeof mask, mask.sets);
  sched_setaffinity(0, sizeof mask, mask.sets);
}

void move_to(std::span<const int> cpus) {
  if (cpus.empty() || std::ranges::count(cpus, sched_getcpu()) > 0) return;
  CpuMask before;
  if (sched_getaffinity(0, sizeof before, before.sets) != 0) return;
  pin(cpus);
  sched_setaffinity(0, sizeof before, before.sets);
}

void wait_for_free_cores() {
  if (sched_getscheduler(0) != SCHED_OTHER) return;  // the user has chosen a policy
  const sched_param no_priority = {};
  sched_setscheduler(0, SCHED_BATCH, &no_priority);
}

}  // namespace ebbtide::this_thread
