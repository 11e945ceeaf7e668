#pragma once

#include <cstddef>
#include <vector>

#include "floor_loops.hpp"
#include "timing.hpp"

namespace bench {

/// The fastest plain loop that reads `size` 16-bit elements, with no times recorded.
contender fastest_read(const std::byte* array, std::size_t size, int threads);

/// Races the plain loops on these arrays, and returns the fastest few with no times recorded. With
/// `norm_first`, each starts with the fastest pass that reads the gradient. `size` is a multiple
/// of 256.
std::vector<contender> fastest_floors(const raw_arrays& arrays, std::size_t size, int threads,
                                      bool norm_first);

}  // namespace bench
