// The check of a caller's arguments. Python sees a ValueError.
#pragma once

#include <stdexcept>

namespace ebbtide {

inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

}  // namespace ebbtide
