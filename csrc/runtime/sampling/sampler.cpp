#include "runtime/sampling/sampler.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <cstring>

namespace ebbtide {
namespace {

// Below this the draw is the best token, as in vLLM.
constexpr double kGreedyTemperature = 1e-5;

float finite_logprob(float value) {
  return value > Sampler::kLogprobFloor ? std::min(value, 0.0f) : Sampler::kLogprobFloor;
}

// SplitMix64's output function.
uint64_t scramble(uint64_t bits) {
  bits += 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

uint64_t noise_key(const SamplerRow& row) {
  return scramble(scramble(row.spec->seed) ^ (uint64_t(row.choice) << 32 | row.history.size()));
}

std::span<const int32_t> output_of(const SamplerRow& row) {
  return row.history.subspan(std::min(row.history.size(), size_t(row.spec->prompt_len)));
}

// `logits` has room for a whole number of words.
void apply_mask(const int32_t* mask, int num_tokens, float* logits) {
  // With a table for the shifts, the loop over a word's bits is vectorised for any CPU.
  static constexpr auto kBits = [] {
    std::array<uint32_t, kTokensPerMaskWord> bits;
    for (size_t bit = 0; bit < bits.size(); ++bit) bits[bit] = 1u << bit;
    return bits;
  }();
  static_assert(kPanelWidth % kTokensPerMaskWord == 0);
  for (int first = 0; first < num_tokens; first += kTokensPerMaskWord) {
    const uint32_t word = *mask++;
    if (word == UINT32_MAX) continue;
    float* part = logits + first;
    for (int bit = 0; bit < kTokensPerMaskWord; ++bit) {
      const float logit = part[bit];
      part[bit] = word & kBits[bit] ? logit : -kInfinity;
    }
  }
}

// `counts` is zeros before and after, so the cost follows the history and not the vocabulary.
void penalise(const SamplerRow& row, int vocab_size, float* logits, uint32_t* counts) {
  const SamplerSpec& spec = *row.spec;
  const bool repetition = spec.repetition_penalty != 1;
  if (!repetition && spec.presence_penalty == 0 && spec.frequency_penalty == 0) return;
  const std::span<const int32_t> output = output_of(row);
  const std::span<const int32_t> penalised = repetition ? row.history : output;
  const auto is_valid = [&](int32_t token) { return token >= 0 && token < vocab_size; };

  // A count is 1 for a token that only the prompt has, and one more for each use in the output.
  for (const int32_t token : penalised) {
    if (is_valid(token)) counts[token] = 1;
  }
  for (const int32_t token : output) {
    if (is_valid(token)) ++counts[token];
  }
  for (const int32_t token : penalised) {
    if (!is_valid(token) || counts[token] == 0) continue;
    const uint32_t uses = std::exchange(counts[token], 0) - 1;
    double logit = logits[token];
    if (logit == -kInfinity) continue;
    logit = logit > 0 ? logit / spec.repetition_penalty : logit * spec.repetition_penalty;
    if (uses > 0) logit -= double(spec.frequency_penalty) * uses + spec.presence_penalty;
    logits[token] = float(std::clamp<double>(logit, -FLT_MAX, FLT_MAX));
  }
}

}  // namespace

bool SamplerSpec::fits(int vocab_size) const {
  const auto is_valid = [&](int token) { return token >= 0 && token < vocab_size; };
  const auto all_valid = [&](const std::vector<int>& ids) {
    return std::all_of(ids.begin(), ids.end(), is_valid);
  };
  for (const auto& [token, bias] : logit_bias) {
    if (!is_valid(token)) return false;
  }
  for (const std::vector<int>& word : bad_words) {
    if (word.empty() || !all_valid(word)) return false;
  }
  return prompt_len >= 0 && all_valid(end_token_ids) && all_valid(allowed_token_ids);
}

struct Sampler::Scratch {
  static constexpr size_t kBytesPerToken = 2 * sizeof(float) + sizeof(uint32_t) + sizeof(Cut);

  Scratch(char* memory, int size, const Kernels& kernels, Workers* workers)
      : passes(kernels, size, workers),
        weights(reinterpret_cast<float*>(memory)),
        logits(weights + size),
        counts(reinterpret_cast<uint32_t*>(logits + size)),
        ranking(reinterpret_cast<Cut*>(counts + size)) {}

  LogitPasses passes;
  float* weights;
  float* logits;
  uint32_t* counts;
  Cut* ranking;
};

Sampler::Sampler(const Kernels& kernels, int vocab_size)
    : kernels_(kernels), vocab_size_(vocab_size), padded_size_(round_up(vocab_size, kPanelWidth)) {}

size_t Sampler::scratch_bytes(int vocab_size) {
  return round_up(vocab_size, kPanelWidth) * Scratch::kBytesPerToken;
}

void Sampler::set_unknown_tokens(std::vector<int> ids) {
  std::erase_if(ids, [&](int id) { return id < 0 || id >= vocab_size_; });
  unknown_tokens_ = std::move(ids);
}

void Sampler::list_top(const SamplerRow& row, float log_total, Scratch& scratch) const {
  scratch.passes.max(row.logits);
  const std::span<Cut> best = scratch.passes.rank_best(row.logits, row.num_top, scratch.ranking);
  std::sort(best.begin(), best.end(), ranks_ahead);
  for (size_t place = 0; place < size_t(row.num_top); ++place) {
    // More were asked for than the tokenizer has: repeat the last, which a dictionary absorbs.
    const Cut entry = best.empty() ? Cut{-kInfinity, 0} : best[std::min(place, best.size() - 1)];
    row.top_token_ids[place] = entry.id;
    row.top_logprobs[place] = finite_logprob(entry.logit - log_total);
  }
}

// The grammar has the last word: bans that would leave none of its tokens give way.
void Sampler::ban_within_mask(const SamplerRow& row, float* logits, Scratch& scratch) const {
  const SamplerSpec& spec = *row.spec;
  scratch.passes.for_each_chunk([&](int, int first, int count) {
    const int32_t* words = row.mask + first / kTokensPerMaskWord;
    apply_mask(words, std::min(count, vocab_size_ - first), logits + first);
  });
  const bool bans_ends = output_of(row).size() < size_t(spec.min_tokens);
  if (spec.allowed_token_ids.empty() && spec.bad_words.empty() && !bans_ends) return;
  void* unbanned = scratch.ranking;  // free until the draw
  std::memcpy(unbanned, logits, vocab_size_ * sizeof(float));
  ban(row, logits, scratch);
  if (scratch.passes.max(logits) == -kInfinity) {
    std::memcpy(logits, unbanned, vocab_size_ * sizeof(float));
  }
}

void Sampler::ban(const SamplerRow& row, float* logits, const Scratch& scratch) const {
  const SamplerSpec& spec = *row.spec;
  if (!spec.allowed_token_ids.empty()) {
    for (const int token : spec.allowed_token_ids) scratch.weights[token] = logits[token];
    std::fill_n(logits, vocab_size_, -kInfinity);
    for (const int token : spec.allowed_token_ids) logits[token] = scratch.weights[token];
  }
  const std::span<const int32_t> output = output_of(row);
  for (const std::vector<int>& word : spec.bad_words) {
    const size_t lead = word.size() - 1;
    if (lead <= output.size() && std::equal(word.begin(), word.end() - 1, output.end() - lead)) {
      logits[word.back()] = -kInfinity;
    }
  }
  if (output.size() < size_t(spec.min_tokens)) {
    for (const int token : spec.end_token_ids) logits[token] = -kInfinity;
  }
}

// Everything that changes logits before the temperature, in vLLM's order.
void Sampler::constrain(const SamplerRow& row, float* logits, Scratch& scratch) const {
  if (row.mask) {
    ban_within_mask(row, logits, scratch);
  } else {
    ban(row, logits, scratch);
  }
  for (const auto& [token, bias] : row.spec->logit_bias) logits[token] += bias;
  penalise(row, vocab_size_, logits, scratch.counts);
}

int Sampler::draw(const SamplerRow& row, const float* logits, Scratch& scratch) const {
  const SamplerSpec& spec = *row.spec;
  LogitPasses& passes = scratch.passes;
  const float max = passes.max(logits);
  if (max == -kInfinity) {  // the settings forbid every token
    return spec.allowed_token_ids.empty() ? 0 : spec.allowed_token_ids.front();
  }
  if (spec.temperature < kGreedyTemperature || max == kInfinity) return passes.best_token(logits);

  float* weights = scratch.weights;
  const float scale = std::max(float(1 / spec.temperature), FLT_MIN);
  float total = passes.exponentiate(logits, max, scale, weights);
  const Cut keep_all = {-kInfinity, 0};
  Cut cut = keep_all;
  if (spec.min_p > 0) {
    const double floor = max + spec.temperature * std::log(spec.min_p);
    cut = {float(std::max<double>(floor, -FLT_MAX)), padded_size_};
  }
  if (spec.top_k > 0 && spec.top_k < vocab_size_) {
    const std::span<Cut> best = passes.rank_best(logits, spec.top_k, scratch.ranking);
    const Cut last = *std::max_element(best.begin(), best.end(), ranks_ahead);
    cut = std::min(cut, Cut{last.logit, last.id + 1}, ranks_ahead);
  }
  const uint64_t key = noise_key(row);
  int winner = passes.gumbel_max(logits, weights, cut, key);
  if (spec.top_p >= 1) return winner;

  // Top-p without finding its boundary. A winner outside the nucleus rules out itself and all that
  // rank behind it, and Gumbel-max runs again with the same noise, so the first winner inside is
  // the one that the nucleus alone would give. Each round halves the weight on average.
  if (ranks_ahead(cut, keep_all)) total = passes.tally(logits, weights, cut).weight;
  while (true) {
    cut = {logits[winner], winner};
    const Tally ahead = passes.tally(logits, weights, cut);
    if (ahead.count == 0 || ahead.weight < spec.top_p * total) return winner;
    winner = passes.gumbel_max(logits, weights, cut, key);
  }
}

Sampled Sampler::sample(const SamplerRow& row, char* memory, Workers* workers) const {
  Scratch scratch(memory, padded_size_, kernels_, workers);
  LogitPasses& passes = scratch.passes;
  const bool wants_logprobs = row.num_top >= 0;
  std::fill(row.logits + vocab_size_, row.logits + padded_size_, -kInfinity);

  float log_total = 0;
  if (wants_logprobs) {
    const float max = passes.max(row.logits);
    log_total = max + std::log(passes.exponentiate(row.logits, max, 1, scratch.weights));
  }
  // A prompt may hold an id that the tokenizer lacks, so read its logit first.
  Cut chosen = {row.target >= 0 ? row.logits[row.target] : 0, row.target};
  for (const int token : unknown_tokens_) row.logits[token] = -kInfinity;

  if (row.target < 0) {
    float* logits = row.logits;
    if (wants_logprobs) {
      logits = scratch.logits;
      passes.for_each_chunk([&](int, int first, int count) {
        std::copy_n(row.logits + first, count, logits + first);
      });
    }
    constrain(row, logits, scratch);
    chosen.id = draw(row, logits, scratch);
    chosen.logit = row.logits[chosen.id];
  }
  if (!wants_logprobs) return {chosen.id, 0, 0};

  if (row.num_top > 0) list_top(row, log_total, scratch);
  const int ahead = passes.tally(row.logits, scratch.weights, chosen).count;
  return {chosen.id, finite_logprob(chosen.logit - log_total), ahead + 1};
}

}  // namespace ebbtide
