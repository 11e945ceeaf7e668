#pragma once

// A step of Muon behind run-time arguments, so that the same cases serve every device.

#include <cstdint>
#include <vector>

#include <shardstep/core/matrix_form.hpp>
#include <shardstep/rules/muon.hpp>
#include <shardstep/steps/step_context.hpp>

namespace test {

enum class muon_storage : std::uint8_t { fp32, master_fp16, split, pure_bf16 };

/// The arrays are converted to the storage for a step, and back.
struct muon_run {
  shardstep::muon rule;
  shardstep::tensor_shape shape;
  shardstep::matrix_form form{};
  std::vector<float> weights;
  std::vector<float> gradient;
  std::vector<float> momentum = std::vector<float>(weights.size());
  shardstep::step_context context{.step = 1};
  muon_storage storage = muon_storage::fp32;
};

/// Steps on the device that the program is linked for.
void step_muon(muon_run& run);

}  // namespace test
