// An encoder's program and its steps, for Python.
#include "bindings/topics.h"
#include "kernels/encoder/bounded.h"
#include "runtime/encoder/steps.h"

namespace ebbtide {
namespace encoder {
namespace {

using Region = std::pair<uintptr_t, size_t>;  // an address, and a width or a size in bytes

void start_pass(Program& program, std::vector<int> lengths, std::vector<int> pool_starts,
                const std::vector<Region>& arrays, const std::vector<uintptr_t>& rooms,
                uint64_t outputs, Region quantized_inputs, Region partials) {
  Batch batch = {std::move(lengths),
                 std::move(pool_starts),
                 {},
                 {},
                 outputs,
                 {at<char>(quantized_inputs.first), quantized_inputs.second},
                 {at<float>(partials.first), partials.second / sizeof(float)}};
  for (const auto& [address, width] : arrays)
    batch.arrays.push_back({at<void>(address), int(width)});
  for (const uintptr_t address : rooms) batch.rooms.push_back(at<char>(address));
  program.start(std::move(batch));
}

void bind_steps(nb::module_& module) {
  nb::enum_<PoolKind>(module, "PoolKind")
      .value("CLS", PoolKind::kCls)
      .value("LAST", PoolKind::kLast)
      .value("MEAN", PoolKind::kMean)
      .value("MAX", PoolKind::kMax)
      .value("MEAN_SQRT_LEN", PoolKind::kMeanSqrtLen)
      .value("WEIGHTED_MEAN", PoolKind::kWeightedMean);

  module.def("bounded_head_bytes", [](int head_size) {
    const BoundedKv kv = {nullptr, kTileTokens, head_size};
    return std::pair(kv.query_bytes(), kTileTokens * kv.token_bytes());
  });

  nb::class_<Step>(module, "EncoderStep")
      .def_static("read_input", read_input)
      .def_static("write_output", write_output)
      .def_static("embed", embed)
      .def_static("add_table_rows", add_table_rows)
      .def_static(
          "norm",
          [](uintptr_t weight, uintptr_t bias, int width, float epsilon, NormResult kind, Tensor x,
             Tensor result) {
            return norm({at<float>(weight), at<float>(bias), width, epsilon}, kind, x, result);
          })
      .def_static("to_activations", to_activations)
      .def_static("linear", linear)
      .def_static("rope_angles", rope_angles)
      .def_static("split_qkv",
                  [](AttentionLayer layer, bool is_bounded, int rope_sections, Tensor qkv,
                     Tensor angles, Tensor queries, Tensor kv) {
                    layer.rope_sections = rope_sections;
                    return split_qkv(layer, is_bounded, qkv, angles, queries, kv);
                  })
      .def_static("attend",
                  [](AttentionLayer layer, bool is_bounded, int lookahead, uintptr_t bias,
                     int bias_reach, Tensor queries, Tensor kv, Tensor result) {
                    layer.relative_bias = at<float>(bias);
                    layer.bias_reach = bias_reach;
                    return attend(layer, is_bounded, lookahead, queries, kv, result);
                  })
      .def_static("merge_rows", merge_rows)
      .def_static("pool", pool)
      .def_static("activate", activate)
      .def_static("tanh", tanh)
      .def_static("sigmoid", sigmoid)
      .def_static("normalize", normalize)
      .def_static("scale", [](int width, uintptr_t factor,
                              Tensor x) { return scale(width, at<float>(factor), x); })
      .def_static("clamp", [](int width, uintptr_t bounds, Tensor x,
                              Tensor result) { return clamp(width, at<float>(bounds), x, result); })
      .def_static("from_bf16", from_bf16)
      .def_static("multiply", multiply)
      .def_static("standardize",
                  [](int width, uintptr_t means, uintptr_t scales, Tensor x, Tensor result) {
                    return standardize(width, at<float>(means), at<float>(scales), x, result);
                  })
      .def_static("copy_columns", copy_columns);
}

void bind_program(nb::module_& module) {
  nb::class_<Tensor>(module, "Tensor")
      .def(nb::init<int, size_t, bool>(), "room"_a, "stride"_a, "is_whole"_a);

  nb::enum_<Progress>(module, "Progress")
      .value("PAUSED", Progress::kPaused)
      .value("FINISHED", Progress::kFinished)
      .value("INTERRUPTED", Progress::kInterrupted);

  nb::class_<Program>(module, "EncoderProgram")
      .def(nb::init<const Kernels&, ThreadPool&, int>(), nb::keep_alive<1, 3>())
      .def("add_phase", &Program::add_phase)
      .def("add", &Program::add)
      .def("start", start_pass)
      .def("advance", &Program::advance, nb::call_guard<nb::gil_scoped_release>())
      .def("start_profile", [](Program& self) { self.profile.start(); })
      .def("stop_profile", [](Program& self) { return Timings{self.profile.stop()}; });
}

}  // namespace
}  // namespace encoder

void bind_encoder(nb::module_& module) {
  encoder::bind_steps(module);
  encoder::bind_program(module);
}

}  // namespace ebbtide
