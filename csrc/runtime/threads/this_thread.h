// What the pool asks of the system's scheduler. None of it changes a result, so a refusal, as in a
// container that lacks the CPU or forbids the call, is no error.
#pragma once

#include <span>

namespace ebbtide::this_thread {

// These two do nothing if there are no CPUs.
void pin(std::span<const int> cpus);
// Leaves the thread free to move away again.
void move_to(std::span<const int> cpus);

// From now on, when woken, it takes an idle core or waits its turn, and preempts nobody.
void wait_for_free_cores();

}  // namespace ebbtide::this_thread
