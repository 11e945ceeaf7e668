#pragma once

// The plain Newton-Schulz iteration in fp64, which shares no code with the library's.

#include <cstddef>
#include <span>
#include <vector>

namespace test {

/// `iterations` of X = a X + (b X X' + c (X X')^2) X, from the row-major u / max(|u|, eps).
std::vector<double> plain_newton_schulz(std::span<const float> u, std::size_t rows,
                                        int iterations = 5, double eps = 1e-7);

/// A wide matrix whose singular values are in proportion to k^-decay, for k from 1.
std::vector<float> with_spectrum(std::size_t rows, std::size_t columns, double decay);

}  // namespace test
