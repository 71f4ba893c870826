// What the files of the module ebbtide._kernels share. Each binds one topic.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <optional>

#include "runtime/program.h"

namespace ebbtide {

namespace nb = nanobind;
using namespace nb::literals;

template <class Element, int kDimensions>
using Array = nb::ndarray<Element, nb::ndim<kDimensions>, nb::c_contig, nb::device::cpu>;

template <class Element>
Element* at(uintptr_t address) {
  return reinterpret_cast<Element*>(address);
}

// Handed over one at a time: as Python's objects, all of them would take 100 MB.
struct Timings {
  std::vector<Timing> all;
  size_t num_taken = 0;

  nb::tuple next() {
    if (num_taken == all.size()) throw nb::stop_iteration();
    const Timing& timing = all[num_taken++];
    return nb::make_tuple(timing.kind, timing.start_ns, timing.end_ns);
  }
};

void bind_packing(nb::module_& module);
void bind_encoder(nb::module_& module);
void bind_attention(nb::module_& module, nb::class_<Program>& program);
void bind_latent_attention(nb::module_& module, nb::class_<Program>& program);
void bind_experts(nb::module_& module, nb::class_<Program>& program);
void bind_lora(nb::module_& module, nb::class_<Program>& program);

}  // namespace ebbtide
