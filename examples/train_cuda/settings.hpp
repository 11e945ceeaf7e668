#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

namespace train_cuda {

struct settings {
  int steps = 300;
  std::size_t layers = 3;
  std::size_t width = 64;
  /// Rows on each rank.
  std::size_t batch = 256;
  double lr = 5e-3;
  double clip = 1.0;

  std::string mode = "sharded";
  int zero = 3;
  std::string offload = "none";

  int ranks = 1;
  std::string id_file{};
  double timeout = 120.0;
  int replicas = 1;
  std::string reduction = "ordered";
};

/// Throws `std::invalid_argument`, naming the flag.
settings parse_settings(std::span<const std::string_view> arguments);

std::string usage();

}  // namespace train_cuda
