#include "runtime/program.h"

#include <cstring>
#include <utility>

namespace ebbtide {
namespace {

// A row of these ops takes a fraction of a microsecond, and handing over a task about one.
constexpr int kRowsPerSmallTask = 8;
// With so many threads for each, rows are sampled in turn by all threads, and not side by side.
constexpr int kThreadsToSpreadRows = 8;

void check_region(const CacheRegion& region) {
  require(region.blocks_per_page > 0 && region.block_bytes > 0 &&
              region.blocks_per_page * region.block_bytes <= region.page_bytes,
          "the cache's blocks do not fit its pages");
}

}  // namespace

// Runs the ops of one step.
class Program::Replay {
 public:
  Replay(Program& program, Workers& workers, const Step& step, const Results& results,
         const Host& host)
      : program_(program), workers_(workers), step_(step), results_(results), host_(host) {
    if (program.states_) chunks_.emplace(step, *program.states_, program.max_drafts_);
    if (!step.batch.adapters.empty()) find_adapters();
  }

  bool goes_on() const { return host_ ? host_goes_on_ : !workers_.stopped(); }

  void operator()(const EmbedOp& op) {
    timed("embed", [&] {
      workers_.run_rows(step_.num_rows(false), 1, [&](int row) {
        const TokenRow& place = step_.rows[row];
        const int token = step_.batch.tokens.row(place.slot)[place.position];
        float* output = op.output.row<float>(row);
        if (token < op.first_token || token >= op.end_token) {
          std::fill_n(output, round_up(op.table.num_inputs, kPanelWidth), 0.0f);
          return;
        }
        workers_.kernels.look_up(op.table, token - op.first_token, output);
        if (const RowAdapters adapters = adapters_of(false); adapters && adapters[row]) {
          adapters[row]->adapt_embedding(workers_.kernels, token - op.first_token, output);
        }
        if (op.scale == 1) return;
        for (int column = 0; column < op.table.num_inputs; ++column) output[column] *= op.scale;
      });
    });
  }

  void operator()(const PositionsOp& op) {
    for (const TokenRow& row : step_.rows) {
      require(row.position < op.num_positions, "a position lies past the model's table of them");
    }
    timed("embed", [&] {
      workers_.run_rows(step_.num_rows(false), 1, [&](int row) {
        float* found = op.scratch.row<float>(row);
        workers_.kernels.look_up(op.table, step_.rows[row].position, found);
        workers_.kernels.add_scaled(found, 1, op.table.num_inputs, op.sums.row<float>(row));
      });
    });
  }

  void operator()(const AnglesOp& op) {
    timed("rope angles",
          [&] { compute_angles(workers_, step_, op.frequencies, op.scale, op.output, op.axes); });
  }

  void operator()(const ImageInputOp& op) {
    for (const ImageRows& image : step_.batch.images) {
      require(size_t(op.part + 1) * op.width <= image.width, "an image's rows are too narrow");
      timed("image input", [&] {
        workers_.run_rows(image.num_rows, kRowsPerSmallTask, [&](int row) {
          const float* part = image.encoded + row * image.width + op.part * op.width;
          float* values = op.rows.row<float>(image.first_row + row);
          if (op.part == 0) {
            std::copy_n(part, op.width, values);
          } else {
            for (int column = 0; column < op.width; ++column) values[column] += part[column];
          }
        });
      });
    }
  }

  void operator()(const NormOp& op) {
    timed("norm", [&] {
      workers_.run_rows(step_.num_rows(op.outputs_only), kRowsPerSmallTask, [&](int row) {
        workers_.kernels.normalize(op.norm, op.input.row<float>(row), op.result,
                                   op.output.row<char>(row));
      });
    });
  }

  void operator()(const ScaleOp& op) {
    timed("layer scalar", [&] {
      workers_.run_rows(step_.num_rows(op.outputs_only), kRowsPerSmallTask, [&](int row) {
        float* values = op.rows.row<float>(row);
        const float factor = *op.factor;
        for (int column = 0; column < op.width; ++column) values[column] *= factor;
      });
    });
  }

  void operator()(const LayerInputOp& op) {
    timed("per-layer input", [&] {
      workers_.run_rows(step_.num_rows(op.outputs_only), kRowsPerSmallTask, [&](int row) {
        const int token = op.outputs_only ? step_.batch.output_rows[row] : row;
        workers_.kernels.gate_layer_input(op.input, op.gate.row<float>(row),
                                          op.projected.row<float>(token),
                                          op.looked_up.row<float>(token), op.output.row<char>(row));
      });
    });
  }

  void operator()(const ToActivationsOp& op) {
    timed("to activations", [&] {
      workers_.run_rows(step_.num_rows(op.outputs_only), kRowsPerSmallTask, [&](int row) {
        workers_.kernels.to_activations(op.input.row<float>(row), op.width,
                                        op.output.row<char>(row));
      });
    });
  }

  void operator()(const LinearOp& op) {
    timed(op.linears[0].epilogue == Epilogue::kGated ? "gated linear" : "linear", [&] {
      products_.clear();
      for (const Linear& linear : op.linears) {
        products_.push_back({linear, step_.num_rows(op.outputs_only)});
        products_.back().linear.adapters = adapters_of(op.outputs_only);
      }
      run_products(workers_, products_);
    });
  }

  void operator()(const ExpertsOp& op) {
    MoeScratch scratch = op.scratch;
    scratch.adapters = adapters_of(op.outputs_only);
    timed("experts", [&] {
      run_experts(workers_, op.moe, scratch, op.input, op.output, op.adds,
                  step_.num_rows(op.outputs_only));
    });
  }

  void operator()(const AttentionOp& op) {
    if (op.latent) return attend_to_latents(op.attention, *op.latent);
    timed("rope and cache write", [&] { run_cache_write(workers_, step_, op.attention); });
    timed("attention", [&] { run_attention(workers_, step_, op.attention); });
  }

  void operator()(const RecurrentOp& op) {
    require(chunks_.has_value(), "the recurrent states are not attached");
    timed("convolution", [&] { run_convolution(workers_, op.layer, op.rows, *chunks_); });
    if (!op.layer.has_matrices()) return;
    const int num_rows = step_.num_rows(false);
    const bool fuses_norm = op.average_call < 0 && num_rows < workers_.size();
    timed("recurrence", [&] { run_scan(workers_, op.layer, op.rows, *chunks_, fuses_norm); });
    if (fuses_norm) return;
    timed("gated norm", [&] {
      if (op.average_call >= 0) {
        run_mean_squares(workers_, op.layer, op.rows, num_rows, op.mean_squares);
        call_host(op.average_call, num_rows);
      }
      run_gated_norm(workers_, op.layer, op.rows, num_rows, op.mean_squares);
    });
  }

  void operator()(const HiddenInputOp& op) {
    const HiddenRows& given = step_.batch.hidden_input;
    const int num_rows = step_.num_rows(false);
    require(given.num_rows == size_t(num_rows) && given.width == size_t(op.width),
            "the model needs a row of hidden input, of its own width, for each token");
    timed("hidden input", [&] {
      workers_.run_rows(num_rows, kRowsPerSmallTask, [&](int row) {
        float* output = op.output.row<float>(row);
        std::copy_n(given.data + row * given.width, op.width, output);
        std::fill(output + op.width, output + round_up(op.width, kPanelWidth), 0.0f);
      });
    });
  }

  void operator()(const HiddenOutputOp& op) {
    const HiddenRows& wanted = step_.batch.hidden_output;
    const int num_rows = step_.num_rows(op.outputs_only);
    if (!wanted.data) return;
    require(wanted.num_rows >= size_t(num_rows) && wanted.width == size_t(op.width),
            "the hidden output has too few rows, or another width than the model's");
    timed("hidden output", [&] {
      workers_.run_rows(num_rows, kRowsPerSmallTask, [&](int row) {
        std::copy_n(op.input.row<float>(row), op.width, wanted.data + row * wanted.width);
      });
    });
  }

  void operator()(const ConcatOp& op) {
    const size_t size = workers_.kernels.activation_bytes;
    const int width = op.left_width + op.right_width;
    timed("concat", [&] {
      workers_.run_rows(step_.num_rows(op.outputs_only), kRowsPerSmallTask, [&](int row) {
        char* end = op.output.row<char>(row);
        end = std::copy_n(op.left.row<char>(row), op.left_width * size, end);
        end = std::copy_n(op.right.row<char>(row), op.right_width * size, end);
        std::fill_n(end, (round_up(width, kStripWidth) - width) * size, 0);
      });
    });
  }

  void operator()(const OutputRowsOp& op) {
    timed("output rows", [&] {
      workers_.run_rows(step_.num_rows(true), kRowsPerSmallTask, [&](int row) {
        std::memcpy(op.output.row<char>(row), op.input.row<char>(step_.batch.output_rows[row]),
                    op.input.stride);
      });
    });
  }

  void operator()(const HostOp& op) {
    timed("sum over ranks", [&] { call_host(op.call, step_.num_rows(op.outputs_only)); });
  }

  void operator()(const AddOp& op) {
    timed("residual", [&] {
      workers_.run_rows(step_.num_rows(op.outputs_only), kRowsPerSmallTask, [&](int row) {
        workers_.kernels.add_scaled(op.input.row<float>(row), 1, op.width, op.sums.row<float>(row));
      });
    });
  }

  void operator()(const HeadOp& op) {
    const int num_outputs = step_.num_rows(true);
    int first = 0;
    for (int left = divide_up(num_outputs, op.slice_rows); left > 0; --left) {
      const int num_rows = (num_outputs - first) / left;
      Linear slice = {op.weight, Epilogue::kStore, op.input.from(first), op.logits};
      slice.scale = op.scale;
      if (const RowAdapters adapters = adapters_of(true)) slice.adapters = adapters + first;
      timed("output head", [&] { run_linear(workers_, slice, num_rows); });
      if (op.gather_call >= 0) timed("gather logits", [&] { call_host(op.gather_call, num_rows); });
      if (op.samples) timed("sampling", [&] { sample_slice(op, first, num_rows); });
      first += num_rows;
    }
  }

 private:
  void attend_to_latents(const Attention& attention, const LatentLayer& latent) {
    timed("rope and cache write", [&] { run_latent_write(workers_, step_, attention, latent); });
    const int num_rows = step_.num_rows(attention.outputs_only);
    int first = 0;
    for (int left = divide_up(num_rows, latent.wave_rows); left > 0; --left) {
      const int count = (num_rows - first) / left;
      LatentWave wave(workers_, step_, attention, latent, first, count);
      timed("latent projections", [&] { wave.project_queries(); });
      timed("attention", [&] { wave.attend(); });
      timed("latent projections", [&] { wave.project_results(); });
      first += count;
    }
  }

  void find_adapters() {
    const Batch& batch = step_.batch;
    require(batch.adapters.size() == batch.counts.size(),
            "the batch needs an adapter for each chunk");
    for (size_t chunk = 0; chunk < batch.counts.size(); ++chunk) {
      const int number = batch.adapters[chunk];
      require(number < 0 || program_.adapters_.contains(number), "a chunk's adapter is not loaded");
      const LoraAdapter* adapter = number < 0 ? nullptr : &program_.adapters_.at(number);
      token_adapters_.insert(token_adapters_.end(), batch.counts[chunk], adapter);
    }
    for (const int row : batch.output_rows) output_adapters_.push_back(token_adapters_[row]);
    workers_.lora_scratch = program_.lora_scratch_;
  }

  RowAdapters adapters_of(bool outputs_only) const {
    const auto& adapters = outputs_only ? output_adapters_ : token_adapters_;
    return adapters.empty() ? nullptr : adapters.data();
  }

  void call_host(int call, int num_rows) {
    require(bool(host_), "a split model cannot run without its other ranks");
    host_goes_on_ = host_(call, num_rows, workers_.stopped());
  }

  void sample_slice(const HeadOp& op, int first, int num_rows) {
    const int size = round_up(program_.shape_.vocab_size, kPanelWidth);
    const auto sample_row = [&](int row, int worker, Workers* spread_over) {
      float* logits = op.logits.row<float>(row);
      if (op.cap > 0) {
        LogitPasses(workers_.kernels, size, spread_over)
            .for_each_chunk([&](int, int id, int count) {
              workers_.kernels.cap_logits(logits + id, count, op.cap);
            });
      }
      sample(first + row, logits, worker, spread_over);
    };
    if (num_rows > 1 && num_rows * kThreadsToSpreadRows > workers_.size()) {
      return workers_.run(num_rows, [&](int row, int worker) { sample_row(row, worker, nullptr); });
    }
    for (int row = 0; row < num_rows && !workers_.stopped(); ++row) sample_row(row, 0, &workers_);
  }

  void sample(int output, float* logits, int worker, Workers* spread_over) {
    const Batch& batch = step_.batch;
    const int vocab_size = program_.shape_.vocab_size;
    if (results_.logits)
      std::copy_n(logits, vocab_size, results_.logits + size_t(output) * vocab_size);
    const int slot = batch.output_slots[output];
    const size_t top_offset = size_t(output) * results_.top_width;
    const SamplerRow row = {
        .logits = logits,
        .spec = program_.specs_[slot].get(),
        .choice = program_.choices_[slot],
        .history = {batch.tokens.row(slot),
                    size_t(step_.rows[batch.output_rows[output]].position) + 1},
        .target = batch.output_targets[output],
        .num_top = batch.output_num_top[output],
        .top_token_ids = results_.top_token_ids + top_offset,
        .top_logprobs = results_.top_logprobs + top_offset,
        .mask = batch.mask_of(output),
    };
    char* scratch = program_.scratch_.sampler + worker * Sampler::scratch_bytes(vocab_size);
    const Sampled sampled = program_.sampler_.sample(row, scratch, spread_over);
    results_.token_ids[output] = sampled.token;
    results_.logprobs[output] = sampled.logprob;
    results_.ranks[output] = sampled.rank;
  }

  template <class Work>
  void timed(const char* kind, const Work& work) {
    if (program_.trace_) program_.trace_->set_kind(kind);
    program_.profile.time(kind, work);
  }

  Program& program_;
  Workers& workers_;
  const Step& step_;
  const Results& results_;
  const Host& host_;
  bool host_goes_on_ = true;
  std::optional<StateChunks> chunks_;
  std::vector<Product> products_;
  std::vector<const LoraAdapter*> token_adapters_;
  std::vector<const LoraAdapter*> output_adapters_;
};

Program::Program(const Kernels& kernels, ThreadPool& pool, ProgramShape shape,
                 ProgramScratch scratch)
    : kernels_(kernels),
      pool_(pool),
      shape_(shape),
      scratch_(scratch),
      sampler_(kernels, shape.vocab_size),
      specs_(shape.max_slots, std::make_shared<const SamplerSpec>()),
      choices_(shape.max_slots) {}

void Program::attach_cache(int group, const CacheRegion& region) {
  require(group >= 0, "a cache group's index is negative");
  check_region(region);
  groups_.resize(std::max(groups_.size(), size_t(group) + 1));
  groups_[group].num_blocks = region.num_blocks();
  for (Op& op : ops_) {
    AttentionOp* attention = std::get_if<AttentionOp>(&op);
    if (!attention || attention->attention.group != group) continue;
    KvLayer& cache = attention->attention.layer.cache;
    const size_t layer_bytes = cache.layer_bytes();
    require((attention->layer_index + 1) * layer_bytes <= region.block_bytes,
            "a layer lies outside its cache group's blocks");
    cache.data = region.data + attention->layer_index * layer_bytes;
    cache.page_bytes = region.page_bytes;
    cache.block_bytes = region.block_bytes;
    cache.blocks_per_page = region.blocks_per_page;
    groups_[group].shape = cache;
  }
}

void Program::attach_states(const CacheRegion& region, size_t layer_bytes, int max_drafts) {
  check_region(region);
  for (Op& op : ops_) {
    RecurrentOp* recurrent = std::get_if<RecurrentOp>(&op);
    if (!recurrent) continue;
    RecurrentLayer& layer = recurrent->layer;
    const size_t end = (recurrent->layer_index + 1) * layer_bytes;
    layer.offset = (end - layer_bytes) / sizeof(float);
    require(layer.log_start(max_drafts) * sizeof(float) == end && end <= region.block_bytes,
            "a recurrent layer's state does not match its place in a block");
  }
  states_ = region;
  max_drafts_ = max_drafts;
}

void Program::set_adapter(int number, LoraAdapter adapter) {
  lora_scratch_.resize(kLoraScratchSize);
  adapters_[number] = std::move(adapter);
}

void Program::drop_adapter(int number) {
  adapters_.erase(number);
  if (adapters_.empty()) lora_scratch_ = std::vector<float>();
}

void Program::set_sampler(int slot, SamplerSpec spec, int choice) {
  require(size_t(slot) < specs_.size(), "a sampler's slot is out of range");
  require(spec.fits(shape_.vocab_size), "a sampler names a token outside the vocabulary");
  const auto same = std::ranges::find_if(specs_, [&](const auto& other) { return *other == spec; });
  specs_[slot] =
      same != specs_.end() ? *same : std::make_shared<const SamplerSpec>(std::move(spec));
  choices_[slot] = choice;
}

// A wrong index here would read or write another sequence's memory without any sign of it.
void Program::check(const Step& step, const Results& results) const {
  const Batch& batch = step.batch;
  require((states_ || !groups_.empty()) && batch.blocks.size() == groups_.size(),
          "the batch needs a block table for each attached cache group");
  for (size_t group = 0; group < groups_.size(); ++group) {
    const KvLayer& cache = groups_[group].shape;
    const Table& table = batch.blocks[group];
    require(cache.data != nullptr, "a cache group is not attached");
    for (const QueryRun& run : step.all_runs) {
      const int first = cache.first_visible(run.first_position) / cache.block_size;
      const int last = (run.first_position + run.num_rows - 1) / cache.block_size;
      require(size_t(run.slot) < table.num_slots && size_t(last) < table.width,
              "a chunk lies outside its block table");
      const auto [least, most] =
          std::minmax_element(table.row(run.slot) + first, table.row(run.slot) + last + 1);
      require(*least >= 0 && *most < groups_[group].num_blocks, "a block id is outside the cache");
    }
  }
  for (size_t output = 0; output < batch.output_rows.size(); ++output) {
    require(size_t(batch.output_slots[output]) < specs_.size(), "an output's slot has no sampler");
    require(batch.output_num_top[output] <= results.top_width, "the results have too few columns");
  }
}

bool Program::run(const Batch& batch, const Results& results, const Host& host) {
  const Step step(batch, shape_.max_tokens, shape_.max_outputs, shape_.vocab_size);
  check(step, results);
  pool_.move_caller();
  Workers workers(kernels_, pool_, scratch_.quantized_inputs, trace_ ? &*trace_ : nullptr);
  workers.partials = trace_ ? traced_partials_ : scratch_.partials;
  Replay replay(*this, workers, step, results, host);
  for (const Op& op : ops_) {
    std::visit(replay, op);
    if (!replay.goes_on()) return false;
  }
  if (trace_) trace_->set_kind({});
  return !workers.stopped();
}

void Program::start_trace(int num_threads) {
  require(num_threads > 0, "a trace needs at least one thread");
  trace_.emplace(num_threads, num_traces_++);
  traced_partials_.resize(scratch_.partials.size() / pool_.size() * num_threads);
}

std::vector<TracedJob> Program::stop_trace() {
  require(trace_.has_value(), "no trace has been started");
  traced_partials_ = std::vector<float>();
  std::vector<TracedJob> jobs = trace_->take();
  trace_.reset();
  return jobs;
}

}  // namespace ebbtide
