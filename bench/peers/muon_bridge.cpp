// Muon's step behind a C interface, for compare_muon.py.

#include <cstddef>
#include <exception>
#include <span>
#include <string>

#include <shardstep/muon.hpp>

namespace ss = shardstep;

/// What `matrix_products::fastest` multiplies with.
extern "C" const char* muon_fastest_products() {
#if defined(SHARDSTEP_HAS_ONEDNN)
  return ss::detail::onednn_products::has_bf16() ? "oneDNN, bf16" : "oneDNN, fp32";
#else
  return "Eigen, for want of oneDNN";
#endif
}

/// Steps one of GPT-2 124M's matrices with the default rule. Returns an error's message, or null.
extern "C" const char* muon_step(int threads, bool fastest, std::size_t rows, std::size_t columns,
                                 float* weights, const float* gradient, float* momentum) try {
  const ss::cpu<> device{threads};
  static ss::muon_scratch scratch(device, {{3072, 768}});
  const ss::muon rule{.products =
                          fastest ? ss::matrix_products::fastest : ss::matrix_products::fp32};
  const std::size_t size = rows * columns;
  ss::step(device, rule, {.step = 1}, std::span{weights, size}, std::span{gradient, size},
           std::span{momentum, size}, scratch, {rows, columns});
  return nullptr;
} catch (const std::exception& failure) {
  static std::string message;
  message = failure.what();
  return message.c_str();
}
