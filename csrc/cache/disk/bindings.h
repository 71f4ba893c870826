// The disk tier's part of the module ebbtide._blocks.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "cache/disk/store.h"

namespace ebbtide::disk {

struct StoreHandle {
  using Memory =
      nanobind::ndarray<uint8_t, nanobind::ndim<1>, nanobind::c_contig, nanobind::device::cpu>;

  std::vector<Memory> memory;  // outlives the store, unless a manager with the same pools has that
  std::shared_ptr<Store> target;
};

void bind(nanobind::module_& module);

}  // namespace ebbtide::disk
