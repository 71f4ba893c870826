#include "runtime/sampling/logit_passes.h"

#include <cmath>
#include <numeric>

namespace ebbtide {
namespace {

constexpr int kLeastChunkSize = 1024;

float just_below(float value) { return std::nextafter(value, -kInfinity); }

}  // namespace

LogitPasses::LogitPasses(const Kernels& kernels, int size, Workers* workers)
    : kernels_(kernels),
      workers_(workers),
      size_(size),
      chunk_size_(std::max(round_up(divide_up(size, kMaxChunks), kPanelWidth), kLeastChunkSize)),
      num_chunks_(divide_up(size, chunk_size_)),
      num_runs_(workers ? std::min(workers->size(), num_chunks_) : 1) {}

float LogitPasses::max(const float* logits) {
  for_each_chunk([&](int chunk, int first, int count) {
    maxima_[chunk] = kernels_.max_logit(logits + first, count);
  });
  return *std::max_element(maxima_.begin(), maxima_.begin() + num_chunks_);
}

int LogitPasses::best_token(const float* logits) const {
  const auto best = std::max_element(maxima_.begin(), maxima_.begin() + num_chunks_);
  return kernels_.next_above(logits, start_of(best - maxima_.begin()), size_, just_below(*best));
}

// Candidates gather until there are twice too many, and the worst that stays sets the bar for the
// rest of the row. The chunks' own best give the first bar, which most chunks do not reach.
std::span<Cut> LogitPasses::rank_best(const float* logits, int count, Cut* ranking) const {
  float bar = -kInfinity;
  if (count <= num_chunks_) {
    ByChunk<float> sorted = {};
    const auto end = std::copy_n(maxima_.begin(), num_chunks_, sorted.begin());
    std::nth_element(sorted.begin(), end - count, end);
    bar = just_below(end[-count]);
  }
  int size = 0;
  const auto thin_out = [&] {
    std::nth_element(ranking, ranking + count - 1, ranking + size, ranks_ahead);
    size = count;
    bar = ranking[count - 1].logit;
  };
  for (int chunk = 0; chunk < num_chunks_; ++chunk) {
    if (maxima_[chunk] <= bar) continue;
    const int end = start_of(chunk + 1);
    for (int id = start_of(chunk); id < end; ++id) {
      if (!(logits[id] > bar)) id = kernels_.next_above(logits, id, end, bar);
      if (id == end) break;
      ranking[size++] = {logits[id], id};
      if (size == 2 * count) thin_out();
    }
  }
  if (size > count) thin_out();
  return {ranking, size_t(size)};
}

float LogitPasses::exponentiate(const float* logits, float max, float scale, float* weights) const {
  ByChunk<float> sums;
  for_each_chunk([&](int chunk, int first, int count) {
    sums[chunk] = kernels_.exponentiate(logits + first, count, max, scale, weights + first);
  });
  return float(std::accumulate(sums.begin(), sums.begin() + num_chunks_, 0.0));
}

Tally LogitPasses::tally(const float* logits, const float* weights, Cut cut) const {
  ByChunk<Tally> tallies;
  for_each_chunk([&](int chunk, int first, int count) {
    const Cut from_first = {cut.logit, cut.id - first};
    tallies[chunk] = kernels_.tally(logits + first, weights + first, count, from_first);
  });
  double weight = 0;
  int count = 0;
  for (const Tally& each : std::span(tallies).first(num_chunks_)) {
    weight += each.weight;
    count += each.count;
  }
  return {float(weight), count};
}

int LogitPasses::gumbel_max(const float* logits, const float* weights, Cut cut,
                            uint64_t key) const {
  ByChunk<Drawn> drawn;
  for_each_run([&](int run, int first, int end) {
    drawn[run] = kernels_.gumbel_max(logits, weights, start_of(first), start_of(end), cut, key);
  });
  return std::ranges::max_element(drawn.begin(), drawn.begin() + num_runs_, {}, &Drawn::speed)->id;
}

}  // namespace ebbtide
