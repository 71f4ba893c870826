// Products with LoRA adapters against plain loops in double precision.
#include "runtime/ops/linear.h"
#include "tests/plain_weights.h"

namespace ebbtide::tests {
namespace {

uint32_t pair_of(float first, float second) { return to_bf16(first) | to_bf16(second) << 16; }

// A random term over whole panels or their halves, both plain and packed.
struct Term {
  Term(const PackedMatrix& matrix, LoraTerm place, unsigned seed)
      : num_inputs(matrix.num_inputs),
        packed(place),
        a(random_values(place.rank * num_inputs, seed, 0.2f)),
        b(random_values(matrix.num_panels * kPanelWidth * place.rank, seed + 1, 0.2f)) {
    const auto a_at = [&](int rank, int input) {
      return input < num_inputs ? a[rank * num_inputs + input] : 0;
    };
    for (int group = 0; group < place.rank; group += kLoraRankGroup) {
      for (int first = 0; first < num_inputs; first += kStripWidth) {
        for (int rank = group; rank < group + kLoraRankGroup; rank += 2) {
          for (int input = first; input < first + kStripWidth; ++input) {
            a_words.push_back(pair_of(a_at(rank, input), a_at(rank + 1, input)));
          }
        }
      }
    }
    for (int first = 0; first < matrix.num_panels * kPanelWidth; first += kHalfPanel) {
      for (int rank = 0; rank < place.rank && covers(first); rank += 2) {
        for (int output = first; output < first + kHalfPanel; ++output) {
          const float* own = &b[output * place.rank + rank];
          b_words.push_back(pair_of(own[0], own[1]));
        }
      }
    }
    packed.a = a_words.data();
    packed.b = b_words.data();
  }

  bool covers(int output) const {
    const int half = output / kHalfPanel % 2;
    return packed.covers(output / kPanelWidth) && half >= packed.first_half &&
           half < packed.end_half;
  }

  double added(const float* inputs, int output) const {
    double sum = 0;
    for (int rank = 0; rank < packed.rank && covers(output); ++rank) {
      double shrunk = 0;
      for (int at = 0; at < num_inputs; ++at)
        shrunk += double(inputs[at]) * a[rank * num_inputs + at];
      sum += shrunk * b[output * packed.rank + rank];
    }
    return packed.scale * sum;
  }

  int num_inputs;
  LoraTerm packed;
  std::vector<float> a, b;
  std::vector<uint32_t> a_words, b_words;
};

void check_adapted(const Kernels& kernels, int num_rows, size_t scratch_size, int num_threads) {
  constexpr int kOutputs = 3 * kPanelWidth, kInputs = 37;
  const Weights weights(kernels, kOutputs, kInputs, false);
  const Term whole(weights.packed, {nullptr, nullptr, 8, 0.5f, 0, 3, 0, 2}, 10);
  const Term early(weights.packed, {nullptr, nullptr, 16, 2, 0, 2, 0, 1}, 20);
  const Term late(weights.packed, {nullptr, nullptr, 8, -1, 1, 3, 1, 2}, 30);
  LoraAdapter one, two, of_other_matrices;
  one.add(weights.packed, whole.packed);
  two.add(weights.packed, early.packed);
  two.add(weights.packed, late.packed);
  const LoraAdapter* const kinds[] = {&one, nullptr, &two, &of_other_matrices};
  std::vector<const LoraAdapter*> adapters;
  for (int row = 0; row < num_rows; ++row) adapters.push_back(kinds[row < 9 ? row % 4 : 2]);

  const std::vector<float> inputs = random_values(size_t(num_rows) * kInputs, 3);
  Matrix input(inputs, kInputs, kernels.activation_bytes);
  Matrix output(num_rows, kOutputs, 4), alone(1, kOutputs, 4);
  std::vector<float> scratch(scratch_size);
  ThreadPool pool(num_threads);
  Workers workers(kernels, pool);
  workers.lora_scratch = scratch;
  Linear linear = {weights.packed, Epilogue::kStore, input.rows(), output.rows()};
  linear.adapters = adapters.data();
  run_linear(workers, linear, num_rows);

  for (int row = 0; row < num_rows; ++row) {
    Linear single = {weights.packed, Epilogue::kStore, input.rows().from(row), alone.rows()};
    single.adapters = adapters[row] ? &adapters[row] : nullptr;
    run_linear(workers, single, 1);
    const float* values = &inputs[size_t(row) * kInputs];
    for (int column = 0; column < kOutputs; ++column) {
      double expected = weights.product(values, column);
      if (adapters[row] == &one) expected += whole.added(values, column);
      if (adapters[row] == &two)
        expected += early.added(values, column) + late.added(values, column);
      CHECK(std::abs(output.at(row, column) - expected) <= 1e-4, "at (%d, %d): %g for %g", row,
            column, output.at(row, column), expected);
      CHECK(alone.at(0, column) == output.at(row, column), "row %d of %d", row, num_rows);
    }
  }
}

KERNEL_TEST(each_row_gets_its_own_adapter_and_equals_that_row_done_alone) {
  check_adapted(kernels, 1, 8, 2);
  check_adapted(kernels, 30, 1024, 3);
  check_adapted(kernels, 30, 100, 2);  // in rounds of four rows
}

}  // namespace
}  // namespace ebbtide::tests
