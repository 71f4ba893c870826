// The sampler's passes over one row of logits, on one thread or spread over all.
//
// The row is cut into chunks by the vocabulary's size alone, and their sums are added in order, so
// the threads change no bit.
#pragma once

#include <array>
#include <span>

#include "runtime/workers.h"

namespace ebbtide {

inline bool ranks_ahead(Cut a, Cut b) {
  return a.logit > b.logit || (a.logit == b.logit && a.id < b.id);
}

// Those that `Kernels` also has are explained there.
class LogitPasses {
 public:
  // `size` is a multiple of kPanelWidth. Without workers, all runs on the calling thread.
  LogitPasses(const Kernels&, int size, Workers*);

  float max(const float* logits);
  // These two need the last call of `max` to have seen the same logits.
  int best_token(const float* logits) const;
  // The `count` best tokens with a logit above minus infinity, in no order.
  std::span<Cut> rank_best(const float* logits, int count, Cut* ranking) const;

  float exponentiate(const float* logits, float max, float scale, float* weights) const;
  Tally tally(const float* logits, const float* weights, Cut) const;
  int gumbel_max(const float* logits, const float* weights, Cut, uint64_t key) const;

  // Calls `work(chunk, first id, ids)`.
  template <class Work>
  void for_each_chunk(const Work& work) const {
    for_each_run([&](int, int first, int end) {
      for (int chunk = first; chunk < end; ++chunk) {
        work(chunk, start_of(chunk), start_of(chunk + 1) - start_of(chunk));
      }
    });
  }

 private:
  static constexpr int kMaxChunks = 128;
  template <class Value>
  using ByChunk = std::array<Value, kMaxChunks>;

  int start_of(int chunk) const { return std::min(chunk * chunk_size_, size_); }

  // Calls `work(run, first chunk, end chunk)`.
  template <class Work>
  void for_each_run(const Work& work) const {
    if (num_runs_ == 1) return work(0, 0, num_chunks_);
    workers_->run_to_end(num_runs_, [&](int run, int) {
      work(run, share_start(num_chunks_, run, num_runs_),
           share_start(num_chunks_, run + 1, num_runs_));
    });
  }

  const Kernels& kernels_;
  Workers* workers_;
  int size_;
  int chunk_size_;
  int num_chunks_;
  int num_runs_;
  ByChunk<float> maxima_;
};

}  // namespace ebbtide
