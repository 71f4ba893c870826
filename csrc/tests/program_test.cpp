// A whole recorded step: its answers under any cut of the work, and its refusal of bad batches.
#include "runtime/program.h"

#include <numeric>
#include <stdexcept>

#include "runtime/packing.h"
#include "tests/harness.h"

namespace ebbtide::tests {
namespace {

constexpr int kWidth = 64;  // also the vocabulary, so that one square matrix serves everywhere
constexpr int kLength = 30;
constexpr int kSlots = 2;
constexpr int kRows = kSlots * kLength;
constexpr int kTop = 2;

// One layer with two query heads and one KV head of 16, and two sequences.
class TinyModel {
 public:
  TinyModel(const Kernels& kernels, int num_threads)
      : pool_(num_threads),
        sampler_scratch_(num_threads * Sampler::scratch_bytes(kWidth)),
        program_(kernels, pool_, {kWidth, kRows, kRows, kSlots}, {sampler_scratch_.data(), {}}) {
    std::vector<uint16_t> halves;
    for (const float value : random_values(kWidth * kWidth, 12, 0.3f))
      halves.push_back(to_bf16(value));
    const PackedMatrix square = {pairs_.data(), nullptr, 1, kWidth};
    pack_rows(kernels, halves.data(), {0, kWidth, {}}, square);
    const PackedMatrix narrow = {pairs_.data(), nullptr, 1, kWidth / 2};  // any weights will do

    const auto buffer = [&](int index) { return buffers_.rows().from(index * kRows); };
    const Rows hidden = buffer(0), normed = buffer(1), qkv = buffer(2), angles = buffer(3);
    const Rows kept = buffer(4), logits = buffer(5);
    const AttentionLayer layer = {
        {.block_size = 16, .num_kv_heads = 1, .head_size = 16}, 2, 0.25f, 2};
    const Norm norm = {ones_.data(), nullptr, kWidth, 1e-5f};
    program_.add(EmbedOp{square, hidden});
    program_.add(AnglesOp{{1.0f, 0.1f}, 1, angles});
    program_.add(NormOp{norm, NormResult::kActivations, hidden, normed, false});
    program_.add(LinearOp{{Linear{square, Epilogue::kStore, normed, qkv}}, false});
    program_.add(AttentionOp{{layer, 0, qkv, angles, normed, true}, 0});
    program_.add(OutputRowsOp{hidden, kept});
    program_.add(LinearOp{{Linear{narrow, Epilogue::kAdd, normed, kept}}, true});
    program_.add(NormOp{norm, NormResult::kActivations, kept, normed, true});
    program_.add(HeadOp{square, normed, logits, 7});
    program_.attach_cache(0, {cache_.data(), cache_.size(), 1024, 1024, 1});
    for (int slot = 0; slot < kSlots; ++slot) {
      SamplerSpec spec;
      spec.seed = slot;
      spec.temperature = 4;
      spec.top_p = 0.9;
      spec.frequency_penalty = 0.5f;
      program_.set_sampler(slot, spec, 0);
    }
    for (int index = 0; index < kRows; ++index) tokens[index] = index * 37 % kWidth;
  }

  // Every row draws. Returns the token and its logprob for each, chunk after chunk.
  std::vector<std::pair<int, float>> step(std::vector<int32_t> slots, int start, int count) {
    const std::vector<int32_t> starts(slots.size(), start), counts(slots.size(), count);
    std::vector<int32_t> rows(slots.size() * count), row_slots;
    std::iota(rows.begin(), rows.end(), 0);
    for (const int row : rows) row_slots.push_back(slots[row / count]);
    const std::vector<int32_t> targets(rows.size(), -1), num_top(rows.size(), kTop);
    const Batch batch = {{tokens.data(), kSlots, kLength},
                         {{blocks.data(), kSlots, 2}},
                         slots,
                         starts,
                         counts,
                         rows,
                         row_slots,
                         targets,
                         num_top};
    std::vector<int32_t> ids(rows.size()), ranks(rows.size()), top_ids(kTop * rows.size());
    std::vector<float> logprobs(rows.size()), top_logprobs(kTop * rows.size());
    CHECK(program_.run(batch, {ids.data(), logprobs.data(), ranks.data(), top_ids.data(),
                               top_logprobs.data(), kTop}));
    std::vector<std::pair<int, float>> draws;
    for (const int row : rows) draws.emplace_back(ids[row], logprobs[row]);
    return draws;
  }

  bool refuses(int slot, int start, int count) {
    try {
      step({slot}, start, count);
    } catch (const std::invalid_argument&) {
      return true;
    }
    return false;
  }

  std::vector<int32_t> tokens = std::vector<int32_t>(kRows);
  std::vector<int32_t> blocks = {3, 0, 1, 2};

 private:
  ThreadPool pool_;
  std::vector<char> sampler_scratch_;
  std::vector<uint32_t> pairs_ = std::vector<uint32_t>(kWidth * kWidth / 2);
  std::vector<float> ones_ = std::vector<float>(kWidth, 1);
  std::vector<char> cache_ = std::vector<char>(4 * 1024, char(0xff));
  Matrix buffers_ = Matrix(6 * kRows, kWidth, 4);
  Program program_;
};

KERNEL_TEST(a_batch_draws_what_each_token_alone_draws) {
  const auto together = TinyModel(kernels, 3).step({0, 1}, 0, kLength);
  TinyModel alone(kernels, 1);
  for (int row = 0; row < kRows; ++row) {
    CHECK(alone.step({row / kLength}, row % kLength, 1)[0] == together[row], "row %d", row);
    CHECK(together[row].second > Sampler::kLogprobFloor);
  }
}

KERNEL_TEST(a_batch_that_points_out_of_bounds_is_refused) {
  TinyModel model(kernels, 2);
  CHECK(model.refuses(kSlots, 0, 1) && model.refuses(-1, 0, 1));
  CHECK(model.refuses(0, kLength - 1, 2) && model.refuses(0, -1, 2));
  model.tokens[5] = kWidth;
  CHECK(model.refuses(0, 0, 6) && !model.refuses(0, 0, 5));
  model.blocks[3] = 4;
  CHECK(model.refuses(1, 0, 17) && !model.refuses(1, 0, 16));
}

}  // namespace
}  // namespace ebbtide::tests
