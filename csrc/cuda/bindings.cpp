// The CUDA part of the module ebbtide._blocks. Only backends/cuda uses it.
#include "cuda/bindings.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>

#include "cuda/device_blocks.h"
#include "handles.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace ebbtide::cuda {
namespace {

using DriverHandle = ebbtide::Handle<Driver>;
using ContextHandle = ebbtide::Handle<Context>;
using Ids = nb::ndarray<const int32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

struct DeviceBackingHandle : BackingHandle {
  const DeviceBacking& get() const { return static_cast<const DeviceBacking&>(*target); }
};

std::span<const int32_t> span_of(const Ids& ids) { return {ids.data(), ids.size()}; }

void bind_driver(nb::module_& module) {
  nb::class_<DriverHandle>(module, "CudaDriver")
      .def_static("open",
                  [](const std::string& library) {
                    const auto driver = Driver::open(library);
                    return driver ? std::optional(DriverHandle{driver}) : std::nullopt;
                  })
      .def(
          "count_devices", [](const DriverHandle& self) { return self.target->count_devices(); },
          WithoutGil())
      .def("describe", [](const DriverHandle& self, int ordinal) {
        const DeviceFacts facts = self.target->describe(ordinal);
        return std::tuple(facts.name, std::tuple(facts.major, facts.minor),
                          facts.has_virtual_memory);
      });
}

void bind_context(nb::module_& module) {
  using Self = ContextHandle;
  nb::class_<Self>(module, "CudaContext")
      .def("__init__",
           [](Self* self, const DriverHandle& driver, int ordinal) {
             new (self) Self{std::make_shared<Context>(driver.target, ordinal)};
           })
      .def_prop_ro("granularity", [](const Self& self) { return self.target->granularity(); })
      .def(
          "memory_info",
          [](const Self& self) {
            const MemoryInfo info = self.target->memory_info();
            return std::tuple(info.free, info.total);
          },
          WithoutGil())
      .def("set_stream",
           [](const Self& self, uintptr_t stream) {
             self.target->stream = reinterpret_cast<void*>(stream);
           })
      .def("advance_fence", [](const Self& self) { return self.target->advance_fence(); })
      .def(
          "wait_for_fence", [](const Self& self) { self.target->wait_for_fence(); }, WithoutGil())
      .def("take_refused_bytes",
           [](const Self& self) { return self.target->refused_bytes.exchange(0); });
}

// With no framework named, nanobind returns a bare DLPack capsule.
nb::ndarray<uint8_t> dlpack_of(const DeviceBackingHandle& self, bool on_host) {
  const Geometry& at = self.get().geometry();
  const size_t shape[] = {static_cast<size_t>(at.num_layers), static_cast<size_t>(at.num_pages),
                          static_cast<size_t>(at.blocks_per_page), at.block_bytes};
  const int64_t strides[] = {static_cast<int64_t>(at.layer_bytes()),
                             static_cast<int64_t>(at.piece_bytes),
                             static_cast<int64_t>(at.block_bytes), 1};
  const int device_type = on_host ? nb::device::cpu::value : nb::device::cuda::value;
  const int device_id = on_host ? 0 : self.get().context().location().id;
  return nb::ndarray<uint8_t>(reinterpret_cast<void*>(self.get().base()), 4, shape,
                              owner_of(self.target), strides, nb::dtype<uint8_t>(), device_type,
                              device_id);
}

void bind_backing(nb::module_& module) {
  using Self = DeviceBackingHandle;
  nb::class_<SavedBlocks>(module, "SavedBlocks");
  nb::class_<Self, BackingHandle>(module, "DeviceBacking")
      .def(
          "__init__",
          [](Self* self, const ContextHandle& context, int32_t num_layers, int32_t num_pages,
             int32_t blocks_per_page, size_t block_bytes, size_t piece_bytes) {
            const Geometry geometry{num_layers, num_pages, blocks_per_page, block_bytes,
                                    piece_bytes};
            new (self) Self{{std::make_shared<DeviceBacking>(context.target, geometry)}};
          },
          "context"_a, "num_layers"_a, "num_pages"_a, "blocks_per_page"_a, "block_bytes"_a,
          "piece_bytes"_a)
      .def_prop_ro("address", [](const Self& self) { return self.get().base(); })
      .def("block_memory",
           [](const Self& self) {
             const auto backing = std::static_pointer_cast<const DeviceBacking>(self.target);
             return ebbtide::Handle<disk::BlockMemory>{std::make_shared<DeviceBlocks>(backing)};
           })
      .def("dlpack", &dlpack_of, "on_host"_a, nb::rv_policy::reference)
      .def("copy", [](const Self& self, const Ids& sources,
                      const Ids& targets) { self.get().copy(span_of(sources), span_of(targets)); })
      .def("save",
           [](const Self& self, const Ids& blocks) { return self.get().save(span_of(blocks)); })
      .def("restore",
           [](const Self& self, const SavedBlocks& saved, const Ids& indices, const Ids& blocks) {
             self.get().restore(saved, span_of(indices), span_of(blocks));
           });
}

}  // namespace

void bind(nb::module_& module) {
  bind_driver(module);
  bind_context(module);
  bind_backing(module);
}

}  // namespace ebbtide::cuda
