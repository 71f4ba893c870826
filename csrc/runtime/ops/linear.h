// Shares matrix products out among the threads.
#pragma once

#include <span>

#include "runtime/ops/lora.h"
#include "runtime/workers.h"

namespace ebbtide {

// The input is activations, whatever the format of the weights.
struct Linear {
  PackedMatrix weight;
  Epilogue epilogue;
  Rows input;
  Rows output;
  Nonlinearity nonlinearity = Nonlinearity::kSilu;  // for the epilogues that have one
  float scale = 1;                                  // for the others
  Clamp clamp = {};
  RowAdapters adapters = nullptr;
};

struct Product {
  Linear linear;
  int num_rows;
  // For a part of the outputs. They go where they would among all of them.
  int first_panel = 0;
  int end_panel = linear.weight.num_panels;
};

// Runs products that do not depend on one another, with as few barriers as the scratch allows.
void run_products(Workers&, std::span<const Product>);

inline void run_linear(Workers& workers, const Linear& linear, int num_rows) {
  const Product product = {linear, num_rows};
  run_products(workers, {&product, 1});
}

}  // namespace ebbtide
