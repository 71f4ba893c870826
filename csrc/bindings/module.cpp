// The module ebbtide._kernels. Memory is owned in Python, and comes here as addresses.
#include "bindings/topics.h"
#include "runtime/dispatch.h"

using namespace ebbtide;

namespace {

using IntVector = Array<const int32_t, 1>;
using IntTable = Array<const int32_t, 2>;

std::span<const int32_t> span_of(const IntVector& array) { return {array.data(), array.size()}; }
Table table_of(const IntTable& array) { return {array.data(), array.shape(0), array.shape(1)}; }

void bind_layouts(nb::module_& module) {
  module.attr("PANEL_WIDTH") = kPanelWidth;
  module.attr("STRIP_WIDTH") = kStripWidth;
  module.attr("MAX_HEAD_SIZE") = kMaxHeadSize;

  nb::class_<Rows>(module, "Rows")
      .def(
          "__init__",
          [](Rows* self, uintptr_t address, size_t stride) {
            new (self) Rows{at<char>(address), stride};
          },
          "address"_a, "stride"_a);

  nb::enum_<Epilogue>(module, "Epilogue")
      .value("STORE", Epilogue::kStore)
      .value("ADD", Epilogue::kAdd)
      .value("GATED", Epilogue::kGated)
      .value("ACTIVATED", Epilogue::kActivated);

  nb::enum_<Nonlinearity>(module, "Nonlinearity")
      .value("SILU", Nonlinearity::kSilu)
      .value("GELU", Nonlinearity::kGelu)
      .value("GELU_TANH", Nonlinearity::kGeluTanh)
      .value("RELU", Nonlinearity::kRelu)
      .value("RELU2", Nonlinearity::kRelu2);

  nb::enum_<NormResult>(module, "NormResult")
      .value("ACTIVATIONS", NormResult::kActivations)
      .value("FLOATS", NormResult::kFloats)
      .value("ADDED", NormResult::kAdded);
}

// Runs `work(worker)` once for each of the pool's threads, and adds up what they return.
template <class Work>
double on_every_thread(ThreadPool& pool, const Work& work) {
  nb::gil_scoped_release released;
  std::vector<double> results(pool.size());
  pool.run(pool.size(), [&](int index, int) { results[index] = work(index); });
  double total = 0;
  for (const double result : results) total += result;
  return total;
}

void bind_machine(nb::module_& module) {
  nb::class_<ThreadPool>(module, "ThreadPool")
      .def(
          "__init__",
          [](ThreadPool* self, int num_threads, std::vector<std::vector<int>> cpus,
             std::vector<int> nodes) {
            new (self) ThreadPool(num_threads, {std::move(cpus), std::move(nodes)});
          },
          "num_threads"_a, "cpus"_a = nb::tuple(), "nodes"_a = nb::tuple())
      .def("node_bounds",
           [](const ThreadPool& self, int num_panels) {
             std::vector<int> bounds;
             for (const int worker : self.node_starts()) {
               bounds.push_back(share_start(num_panels, worker, self.size()));
             }
             return bounds;
           })
      .def("close", &ThreadPool::close, nb::call_guard<nb::gil_scoped_release>())
      .def_prop_ro("num_threads", &ThreadPool::size)
      .def_prop_rw("interrupted", &ThreadPool::interrupted, &ThreadPool::set_interrupted)
      .def_prop_ro("progress", &ThreadPool::progress);

  nb::class_<Kernels>(module, "Kernels")
      .def_prop_ro("name", [](const Kernels& self) { return self.name; })
      .def_ro("activation_bytes", &Kernels::activation_bytes)
      .def_prop_ro("takes_float16", &Kernels::takes_float16)
      .def("float_operations",
           [](const Kernels& self, ThreadPool& pool, int64_t rounds) {
             return on_every_thread(pool, [&](int) { return self.float_rate(rounds); });
           })
      .def("int8_operations",
           [](const Kernels& self, ThreadPool& pool, int64_t rounds) {
             return on_every_thread(pool, [&](int) { return self.integers->int8_rate(rounds); });
           })
      .def("int4_operations",
           [](const Kernels& self, ThreadPool& pool, int64_t rounds) {
             return on_every_thread(pool, [&](int) { return self.integers->int4_rate(rounds); });
           })
      .def("read_memory",
           [](const Kernels& self, ThreadPool& pool, Array<const uint8_t, 1> memory, int streams) {
             const char* data = reinterpret_cast<const char*>(memory.data());
             const size_t share = memory.size() / pool.size() / 4096 * 4096;
             on_every_thread(pool, [&](int index) {
               return self.read_memory(data + index * share, share, streams);
             });
           });
  module.def("supported_kernels", &supported_kernels, nb::rv_policy::reference);
  module.def("sampler_scratch_bytes", &Sampler::scratch_bytes);
}

void bind_recurrent(nb::module_& module) {
  module.attr("MAX_CONV_SIZE") = kMaxConvSize;

  nb::enum_<Recurrence>(module, "Recurrence")
      .value("SHORT_CONV", Recurrence::kShortConv)
      .value("GATED_DELTA", Recurrence::kGatedDelta)
      .value("MAMBA2", Recurrence::kMamba2);

  nb::class_<RecurrentLayer>(module, "RecurrentLayer")
      .def(
          "__init__",
          [](RecurrentLayer* self, Recurrence kind, int conv_size, int value_size, int num_heads,
             int key_size, int num_key_heads) {
            new (self)
                RecurrentLayer{kind, conv_size, value_size, num_heads, key_size, num_key_heads};
            const bool has_whole_groups = num_key_heads > 0 && num_heads % num_key_heads == 0;
            require(conv_size > 0 && conv_size <= kMaxConvSize && key_size <= kMaxHeadSize &&
                        (self->has_matrices() ? has_whole_groups : num_heads == 1),
                    "no kernel takes a recurrent layer of this shape");
          },
          "kind"_a, "conv_size"_a, "value_size"_a, "num_heads"_a, "key_size"_a, "num_key_heads"_a)
      .def_prop_ro("mixed_width", &RecurrentLayer::mixed_width)
      .def("set_conv",
           [](RecurrentLayer& self, uintptr_t weight, uintptr_t bias) {
             self.conv = at<float>(weight);
             self.conv_bias = at<float>(bias);
           })
      .def("set_decay",
           [](RecurrentLayer& self, uintptr_t rates, uintptr_t step_bias) {
             self.decay_rates = at<float>(rates);
             self.step_bias = at<float>(step_bias);
           })
      .def("set_norm",
           [](RecurrentLayer& self, uintptr_t weight, float epsilon) {
             self.norm_weight = at<float>(weight);
             self.epsilon = epsilon;
           })
      .def("set_skip", [](RecurrentLayer& self, uintptr_t skip) { self.skip = at<float>(skip); })
      .def_rw("min_step", &RecurrentLayer::min_step)
      .def_rw("max_step", &RecurrentLayer::max_step);
}

void bind_recording(nb::class_<Program>& program) {
  program
      .def("add_embed",
           [](Program& self, PackedMatrix table, Rows output, float scale, int first_token,
              int end_token) {
             self.add(EmbedOp{table, output, scale, first_token, end_token});
           })
      .def("add_positions",
           [](Program& self, PackedMatrix table, int num_positions, Rows scratch, Rows sums) {
             self.add(PositionsOp{table, num_positions, scratch, sums});
           })
      .def("add_angles",
           [](Program& self, std::vector<float> frequencies, float scale, Rows output,
              std::vector<int> axes) {
             require(axes.empty() || axes.size() == frequencies.size(),
                     "M-RoPE needs an axis for each frequency");
             for (const int axis : axes)
               require(axis >= 0 && axis < kRopeAxes, "M-RoPE has three axes");
             self.add(AnglesOp{std::move(frequencies), scale, output, std::move(axes)});
           })
      .def("add_image_input",
           [](Program& self, int width, int part, Rows rows) {
             self.add(ImageInputOp{width, part, rows});
           })
      .def("add_norm",
           [](Program& self, uintptr_t weight, uintptr_t bias, int width, float epsilon,
              NormResult result, Rows input, Rows output, bool outputs_only) {
             const Norm norm = {at<float>(weight), at<float>(bias), width, epsilon};
             self.add(NormOp{norm, result, input, output, outputs_only});
           })
      .def("add_scale",
           [](Program& self, int width, uintptr_t factor, Rows rows, bool outputs_only) {
             self.add(ScaleOp{width, at<float>(factor), rows, outputs_only});
           })
      .def("add_layer_input",
           [](Program& self, uintptr_t norm_weight, int width, float epsilon,
              Nonlinearity nonlinearity, float table_scale, float scale, Rows gate, Rows projected,
              Rows looked_up, Rows output, bool outputs_only) {
             const Norm norm = {at<float>(norm_weight), nullptr, width, epsilon};
             const LayerInput input = {norm, nonlinearity, table_scale, scale};
             self.add(LayerInputOp{input, gate, projected, looked_up, output, outputs_only});
           })
      .def("add_to_activations",
           [](Program& self, int width, Rows input, Rows output, bool outputs_only) {
             self.add(ToActivationsOp{width, input, output, outputs_only});
           })
      .def("add_linear",
           [](Program& self, Rows input, const std::vector<std::pair<PackedMatrix, Rows>>& parts,
              Epilogue epilogue, Nonlinearity nonlinearity, float scale, bool outputs_only) {
             require(!parts.empty(), "a product needs a matrix");
             LinearOp op = {{}, outputs_only};
             for (const auto& [weight, output] : parts) {
               op.linears.push_back({weight, epilogue, input, output, nonlinearity, scale});
             }
             self.add(std::move(op));
           })
      .def("add_recurrent",
           [](Program& self, RecurrentLayer layer, int layer_index, Rows projected, Rows mixed,
              Rows output, int average_call, Rows mean_squares) {
             const RecurrentRows rows = {projected, mixed, output};
             self.add(RecurrentOp{layer, layer_index, rows, average_call, mean_squares});
           })
      .def("add_hidden_input",
           [](Program& self, int width, Rows output) {
             self.add(HiddenInputOp{width, output});
           })
      .def("add_hidden_output",
           [](Program& self, int width, Rows input, bool outputs_only) {
             self.add(HiddenOutputOp{width, input, outputs_only});
           })
      .def("add_concat",
           [](Program& self, Rows left, int left_width, Rows right, int right_width, Rows output,
              bool outputs_only) {
             self.add(ConcatOp{left, left_width, right, right_width, output, outputs_only});
           })
      .def("add_output_rows",
           [](Program& self, Rows input, Rows output) {
             self.add(OutputRowsOp{input, output});
           })
      .def("add_host_call",
           [](Program& self, int call, bool outputs_only) {
             self.add(HostOp{call, outputs_only});
           })
      .def("add_residual",
           [](Program& self, int width, Rows input, Rows sums, bool outputs_only) {
             self.add(AddOp{width, input, sums, outputs_only});
           })
      .def("add_head", [](Program& self, Rows input, PackedMatrix weight, Rows logits,
                          int slice_rows, float cap, int gather_call, bool samples, float scale) {
        self.add(HeadOp{weight, input, logits, slice_rows, cap, gather_call, samples, scale});
      });
}

SamplerSpec read_sampler(nb::handle from) {
  SamplerSpec spec;
  const auto read = [&]<class Field>(const char* name, Field& field) {
    field = nb::cast<Field>(from.attr(name));
  };
  read("prompt_len", spec.prompt_len);
  read("seed", spec.seed);
  read("temperature", spec.temperature);
  read("top_k", spec.top_k);
  read("top_p", spec.top_p);
  read("min_p", spec.min_p);
  read("presence_penalty", spec.presence_penalty);
  read("frequency_penalty", spec.frequency_penalty);
  read("repetition_penalty", spec.repetition_penalty);
  read("min_tokens", spec.min_tokens);
  read("end_token_ids", spec.end_token_ids);
  read("logit_bias", spec.logit_bias);
  read("allowed_token_ids", spec.allowed_token_ids);
  read("bad_words", spec.bad_words);
  return spec;
}

using StateArrays = std::tuple<IntVector, IntVector, IntVector, IntVector, IntVector, IntVector>;

HiddenRows hidden_rows_of(const std::optional<Array<float, 2>>& array) {
  return array ? HiddenRows{array->data(), array->shape(0), array->shape(1)} : HiddenRows{};
}

bool run_step(Program& program, IntTable tokens, std::vector<IntTable> blocks, IntVector slots,
              IntVector starts, IntVector counts, IntVector output_rows, IntVector output_slots,
              IntVector output_targets, IntVector output_num_top, Array<int32_t, 1> token_ids,
              Array<float, 1> logprobs, Array<int32_t, 1> ranks, Array<int32_t, 2> top_token_ids,
              Array<float, 2> top_logprobs, std::optional<Array<float, 2>> logits,
              std::optional<std::pair<IntVector, IntTable>> masks,
              std::optional<StateArrays> states, std::optional<Array<float, 2>> hidden_input,
              std::optional<Array<float, 2>> hidden_output, std::optional<IntVector> adapters,
              std::vector<std::pair<int, Array<const float, 2>>> images,
              std::optional<IntTable> rope_positions, const Host& host) {
  Batch batch = {table_of(tokens),       {},
                 span_of(slots),         span_of(starts),
                 span_of(counts),        span_of(output_rows),
                 span_of(output_slots),  span_of(output_targets),
                 span_of(output_num_top)};
  for (const IntTable& table : blocks) batch.blocks.push_back(table_of(table));
  if (masks) {
    batch.output_masks = span_of(masks->first);
    batch.masks = table_of(masks->second);
  }
  if (states) {
    batch.states = std::apply([](auto&... each) { return StateRows{span_of(each)...}; }, *states);
  }
  batch.hidden_input = hidden_rows_of(hidden_input);
  batch.hidden_output = hidden_rows_of(hidden_output);
  if (adapters) batch.adapters = span_of(*adapters);
  for (const auto& [first_row, encoded] : images) {
    batch.images.push_back({first_row, int(encoded.shape(0)), encoded.data(), encoded.shape(1)});
  }
  if (rope_positions) batch.rope_positions = {rope_positions->data(), rope_positions->size()};
  const Results results = {token_ids.data(),
                           logprobs.data(),
                           ranks.data(),
                           top_token_ids.data(),
                           top_logprobs.data(),
                           int(top_token_ids.shape(1)),
                           logits ? logits->data() : nullptr};
  nb::gil_scoped_release released;
  return program.run(batch, results, host);
}

}  // namespace

NB_MODULE(_kernels, module) {
  // Runners that live until the interpreter ends are not leaks.
  nb::set_leak_warnings(false);
  bind_layouts(module);
  bind_packing(module);
  bind_machine(module);
  bind_recurrent(module);

  nb::class_<Program> program(module, "Program");
  bind_attention(module, program);
  bind_latent_attention(module, program);
  bind_experts(module, program);
  bind_lora(module, program);
  bind_encoder(module);
  bind_recording(program);
  program
      .def(
          "__init__",
          [](Program* self, const Kernels& kernels, ThreadPool& pool, int vocab_size,
             int max_tokens, int max_outputs, int max_slots, uintptr_t sampler, uintptr_t partials,
             size_t bytes) {
            const ProgramScratch scratch = {at<char>(sampler),
                                            {at<float>(partials), bytes / sizeof(float)}};
            new (self)
                Program(kernels, pool, {vocab_size, max_tokens, max_outputs, max_slots}, scratch);
          },
          "kernels"_a, "pool"_a, "vocab_size"_a, "max_tokens"_a, "max_outputs"_a, "max_slots"_a,
          "sampler_address"_a, "partials_address"_a, "partials_bytes"_a, nb::keep_alive<1, 3>())
      .def("attach_cache",
           [](Program& self, int group, Array<uint8_t, 1> memory, size_t page_bytes,
              size_t block_bytes, int blocks_per_page) {
             char* data = reinterpret_cast<char*>(memory.data());
             self.attach_cache(group,
                               {data, memory.size(), page_bytes, block_bytes, blocks_per_page});
           })
      .def("attach_states",
           [](Program& self, Array<uint8_t, 1> memory, size_t page_bytes, size_t block_bytes,
              int blocks_per_page, size_t layer_bytes, int max_drafts) {
             char* data = reinterpret_cast<char*>(memory.data());
             self.attach_states({data, memory.size(), page_bytes, block_bytes, blocks_per_page},
                                layer_bytes, max_drafts);
           })
      .def("set_sampler",
           [](Program& self, int slot, nb::handle spec) {
             self.set_sampler(slot, read_sampler(spec), nb::cast<int>(spec.attr("choice")));
           })
      .def("attach_input_scratch",
           [](Program& self, uintptr_t address, size_t bytes) {
             self.attach_input_scratch({at<char>(address), bytes});
           })
      .def("set_unknown_tokens", &Program::set_unknown_tokens)
      .def("run", run_step, "tokens"_a.noconvert(), "blocks"_a.noconvert(), "slots"_a, "starts"_a,
           "counts"_a, "output_rows"_a, "output_slots"_a, "output_targets"_a, "output_num_top"_a,
           "token_ids"_a, "logprobs"_a, "ranks"_a, "top_token_ids"_a, "top_logprobs"_a,
           "logits"_a.none(), "masks"_a.none(), "states"_a.none(), "hidden_input"_a.none(),
           "hidden_output"_a.noconvert().none(), "adapters"_a.none(), "images"_a,
           "rope_positions"_a.none(), "host"_a.none())
      .def("start_profile", [](Program& self) { self.profile.start(); })
      .def("stop_profile", [](Program& self) { return Timings{self.profile.stop()}; })
      .def("start_trace", &Program::start_trace)
      .def("stop_trace", [](Program& self) {
        nb::list jobs;
        for (const TracedJob& job : self.stop_trace()) {
          jobs.append(nb::make_tuple(std::string(job.kind), job.bytes_read, job.task_seconds));
        }
        return jobs;
      });

  nb::class_<Timings>(module, "Timings")
      .def("__iter__", [](nb::handle self) { return nb::borrow(self); })
      .def("__next__", &Timings::next);
}
