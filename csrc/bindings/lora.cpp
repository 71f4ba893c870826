// LoRA adapters, for Python.
#include "bindings/topics.h"

namespace ebbtide {

void bind_lora(nb::module_& module, nb::class_<Program>& program) {
  module.attr("LORA_RANK_GROUP") = kLoraRankGroup;
  module.attr("LORA_SCRATCH_BYTES") = kLoraScratchSize * sizeof(float);

  nb::class_<LoraTerm>(module, "LoraTerm")
      .def(
          "__init__",
          [](LoraTerm* self, uintptr_t a, uintptr_t b, int rank, float scale,
             std::pair<int, int> panels, std::pair<int, int> halves) {
            new (self) LoraTerm{at<uint32_t>(a), at<uint32_t>(b), rank,         scale,
                                panels.first,    panels.second,   halves.first, halves.second};
          },
          "a_address"_a, "b_address"_a, "rank"_a, "scale"_a, "panels"_a, "halves"_a);

  nb::class_<LoraAdapter>(module, "LoraAdapter")
      .def(nb::init<>())
      .def("add", &LoraAdapter::add)
      .def("set_embedding", &LoraAdapter::set_embedding);

  program.def("set_adapter", &Program::set_adapter).def("drop_adapter", &Program::drop_adapter);
}

}  // namespace ebbtide
