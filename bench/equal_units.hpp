#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include <shardstep/zero/layout.hpp>

namespace bench {

/// `count` units, each of `tensors` tensors with `size` elements. The units take turns in the
/// groups.
inline shardstep::layout equal_units(std::size_t count, std::size_t size, std::size_t tensors = 1,
                                     std::size_t groups = 1) {
  shardstep::layout layout;
  for (std::size_t unit = 0; unit < count; ++unit) {
    std::vector<shardstep::tensor_spec> specs;
    specs.reserve(tensors);
    for (std::size_t i = 0; i < tensors; ++i) {
      specs.push_back(
          {.name = std::to_string((unit * tensors) + i), .shape = {size}, .group = unit % groups});
    }
    layout.add_unit(std::to_string(unit), specs);
  }
  return layout;
}

}  // namespace bench
