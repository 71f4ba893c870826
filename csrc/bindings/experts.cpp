// Mixtures of experts, for Python.
#include "bindings/topics.h"

namespace ebbtide {

void bind_experts(nb::module_& module, nb::class_<Program>& program) {
  nb::class_<MoE>(module, "MoeLayer")
      .def(
          "__init__",
          [](MoE* self, PackedMatrix router,
             const std::vector<std::pair<PackedMatrix, PackedMatrix>>& experts, Epilogue epilogue,
             Nonlinearity nonlinearity, int top_k, bool renormalize) {
            require(top_k > 0 && size_t(top_k) <= experts.size(),
                    "a row must take some of the experts");
            new (self) MoE{router, {}, {epilogue, nonlinearity}, top_k, renormalize};
            for (const auto& [up, down] : experts) self->experts.push_back({up, down});
          },
          "router"_a, "experts"_a, "epilogue"_a, "nonlinearity"_a, "top_k"_a, "renormalize"_a)
      .def("set_sigmoid",
           [](MoE& self, uintptr_t bias, int num_groups, int top_groups, float epsilon) {
             const int count = int(self.experts.size());
             require(top_groups > 0 && (top_groups >= num_groups ||
                                        (count % num_groups == 0 && count >= 2 * num_groups)),
                     "the experts must form equal groups of two or more");
             self.sigmoid = {at<float>(bias), num_groups, top_groups, epsilon};
           })
      .def("set_shared",
           [](MoE& self, PackedMatrix up, PackedMatrix down, Epilogue epilogue,
              Nonlinearity nonlinearity,
              bool has_gate) { self.shared = {{up, down}, {epilogue, nonlinearity}, has_gate}; })
      .def("set_latent",
           [](MoE& self, PackedMatrix into, PackedMatrix out_of) { self.latent = {into, out_of}; })
      .def("set_clamp",
           [](MoE& self, float limit, float gain) {
             require(limit > 0 && self.activating.epilogue == Epilogue::kGated,
                     "a clamp needs gated experts and a positive limit");
             self.activating.clamp = {limit, gain};
           })
      .def("set_expert_scales",
           [](MoE& self, uintptr_t address) { self.expert_scales = at<float>(address); })
      .def_rw("router_input", &MoE::router_input)
      .def_rw("score_scale", &MoE::score_scale)
      .def_rw("routed_scale", &MoE::routed_scale)
      .def_rw("scale", &MoE::scale);

  nb::class_<MoeScratch>(module, "MoeScratch")
      .def(nb::init<Rows, Rows, Rows, int, Rows, Rows, Rows>(), "scores"_a, "grouped"_a, "inner"_a,
           "num_rows"_a, "merits"_a, "latent_inputs"_a, "latent_sums"_a);

  program.def("add_experts", [](Program& self, const MoE& moe, MoeScratch scratch, Rows input,
                                Rows output, bool adds, bool outputs_only) {
    self.add(ExpertsOp{moe, scratch, input, output, adds, outputs_only});
  });
}

}  // namespace ebbtide
