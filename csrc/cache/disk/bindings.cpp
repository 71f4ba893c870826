#include "cache/disk/bindings.h"

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <cstring>

#include "cache/require.h"
#include "handles.h"

namespace nb = nanobind;

namespace ebbtide::disk {
namespace {

// A group's memory on the host, the bytes of a page, and its blocks.
using HostRegion = std::tuple<StoreHandle::Memory, int64_t, int32_t>;
// That or a device's, and the bytes of a block.
using Region = std::tuple<std::variant<Handle<BlockMemory>, HostRegion>, int64_t>;

Capacity capacity_of(int64_t most_bytes, const std::vector<int64_t>& block_bytes) {
  require(most_bytes >= 0 && !block_bytes.empty() && std::ranges::min(block_bytes) > 0,
          "a disk store needs a size, and a cache group");
  return {most_bytes, block_bytes};
}

void make_store(StoreHandle* self, nb::handle place, int64_t most_bytes,
                const std::vector<Region>& regions, int32_t rank) {
  std::vector<StoreHandle::Memory> held;
  std::vector<Group> groups;
  std::vector<int64_t> sizes;
  for (const auto& [where, block_bytes] : regions) {
    sizes.push_back(block_bytes);
    if (const auto* on_device = std::get_if<Handle<BlockMemory>>(&where)) {
      groups.push_back({on_device->target, block_bytes});
      continue;
    }
    const auto& [memory, page_bytes, blocks_per_page] = std::get<HostRegion>(where);
    held.push_back(memory);
    groups.push_back(
        {std::make_shared<HostBlocks>(memory.data(), page_bytes, blocks_per_page, block_bytes),
         block_bytes});
  }
  const Capacity capacity = capacity_of(most_bytes, sizes);
  auto volume = nb::isinstance<nb::bytes>(place)
                    ? Volume::in_folder(nb::borrow<nb::bytes>(place).c_str())
                    : Volume::in_file(nb::cast<int>(place), capacity.largest_segment_bytes());
  // A forked child has none of its threads.
  const auto destroy = [owner = getpid()](Store* store) {
    if (getpid() == owner) delete store;
  };
  auto* store = new Store(std::move(volume), capacity, std::move(groups), rank);
  new (self) StoreHandle{std::move(held), std::shared_ptr<Store>(store, destroy)};
}

void open(const StoreHandle& self, const nb::bytes& digest) {
  Key key;
  require(digest.size() == key.size(), "a key has 32 bytes");
  std::memcpy(key.data(), digest.data(), key.size());
  self.target->open(key);
}

bool flush(const StoreHandle& self, double seconds) {
  const std::chrono::duration<double> patience(seconds);
  return self.target->flush(std::chrono::duration_cast<std::chrono::nanoseconds>(patience));
}

nb::tuple stats_of(const StoreHandle& self) {
  const Stats stats = self.target->stats();
  return nb::make_tuple(stats.stored_bytes, stats.written_bytes, stats.read_bytes,
                        stats.read_nanoseconds / 1e9, stats.write_failures, stats.read_failures,
                        stats.problem.c_str());
}

}  // namespace

void bind(nb::module_& module) {
  using Self = const StoreHandle&;
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
  module.def("xxh64", [](const nb::bytes& data, uint64_t seed) {
    return xxh64(data.data(), data.size(), seed);
  });
  nb::class_<Handle<BlockMemory>>(module, "BlockMemory");
  nb::class_<StoreHandle>(module, "DiskStore")
      .def("__init__", &make_store)
      .def_static("memory_bytes",
                  [](int64_t most_bytes, const std::vector<int64_t>& block_bytes) {
                    return Store::memory_bytes(capacity_of(most_bytes, block_bytes));
                  })
      .def("open", &open)
      .def_prop_ro("is_open", [](Self self) { return self.target->is_open(); })
      .def("progress",
           [](Self self, int64_t number) {
             const Progress progress = self.target->progress(number);
             return std::tuple(progress.is_done, progress.num_good, progress.last_base);
           })
      .def("stats", &stats_of)
      .def("clear", [](Self self) { self.target->clear(); })
      .def("flush", &flush, WithoutGil())
      .def(
          "close", [](Self self) { self.target->close(); }, WithoutGil())
      .def("begin_replayed_reads",
           [](Self self, int64_t end) { self.target->begin_replayed_reads(end); })
      .def_prop_ro("num_reads", [](Self self) { return self.target->num_reads(); })
      .def("take_journal",
           [](Self self) {
             const std::string journal = self.target->take_journal();
             return nb::bytes(journal.data(), journal.size());
           })
      .def("replay", [](Self self, const nb::bytes& journal) {
        self.target->replay({journal.c_str(), journal.size()});
      });
}

}  // namespace ebbtide::disk
