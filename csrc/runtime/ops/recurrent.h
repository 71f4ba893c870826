// Finds a step's recurrent states, and shares one layer's work on them out among the threads.
#pragma once

#include <vector>

#include "kernels/recurrent/recurrent_layer.h"
#include "runtime/step.h"
#include "runtime/workers.h"

namespace ebbtide {

// The same for all of a step's layers.
class StateChunks {
 public:
  // Throws std::invalid_argument if the batch's `states` break a rule of `StateRows`.
  StateChunks(const Step&, const CacheRegion&, int max_drafts);
  StateChunks(const StateChunks&) = delete;

  std::span<const StateChunk> all() const { return chunks_; }

 private:
  std::vector<StateChunk> chunks_;
  std::vector<StateCheckpoint> checkpoints_;  // the chunks point into it
};

// In this order. A layer without matrices needs only the first.
void run_convolution(Workers&, const RecurrentLayer&, const RecurrentRows&, const StateChunks&);
// With `fuses_norm`, the task that ends a head also norms it, and the rest are not needed.
void run_scan(Workers&, const RecurrentLayer&, const RecurrentRows&, const StateChunks&,
              bool fuses_norm);
// Only where ranks share a group of heads: writes one float for each row, for them to average.
void run_mean_squares(Workers&, const RecurrentLayer&, const RecurrentRows&, int num_rows,
                      Rows mean_squares);
void run_gated_norm(Workers&, const RecurrentLayer&, const RecurrentRows&, int num_rows,
                    Rows mean_squares = {});

}  // namespace ebbtide
