// Groups, unused tensors, clipping, norms and the EMA, against PyTorch's optimizers side by side.

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "groups/group_job.hpp"
#include "support/catch.hpp"

namespace test::groups {
namespace {

struct pytorch_tensor {
  ss::tensor_spec spec;
  std::int64_t steps;
  /// Before the last step.
  ss::tensor_norms norms;
  std::vector<float> weights;
  std::vector<float> ema;
};

TEST_CASE("groups follow PyTorch element by element, through steps that leave tensors unused") {
  const std::vector<pytorch_tensor> expected{
#include "fixtures/pytorch_groups.inc"
  };
  group_job run = at({.model = {}, .iterations = 8}, 3, 2);
  run.rules.erase(run.rules.begin() + 2);
  run.options.max_grad_norm = 10;
  run.options.buckets.largest_resident_unit = 0;
  std::vector<ss::tensor_spec> specs;
  specs.reserve(expected.size());
  for (const pytorch_tensor& tensor : expected) {
    specs.push_back(tensor.spec);
  }
  run.model.add_unit("all", specs);

  const results ours = on_cpu(run);
  for (std::size_t t = 0; t < expected.size(); ++t) {
    const pytorch_tensor& theirs = expected[t];
    // PyTorch orthogonalises in bf16. Muon moves a weight by some 0.03 here.
    const float tolerance = theirs.spec.group == 0 ? 2e-3F : 1e-6F;
    CAPTURE(theirs.spec.name);
    CHECK(ours.steps[t] == theirs.steps);
    CHECK(std::abs(ours.norms.back()[1 + (2 * t)] - theirs.norms.gradient) < 1e-5);
    CHECK(std::abs(ours.norms.back()[2 + (2 * t)] - theirs.norms.weights) < 5 * tolerance);
    for (std::size_t i = 0; i < theirs.spec.size(); ++i) {
      CAPTURE(i);
      REQUIRE(std::abs(ours.weights[t][i] - theirs.weights.at(i)) < tolerance);
      REQUIRE(std::abs(ours.ema[t][i] - theirs.ema.at(i)) < tolerance);
    }
  }
}

}  // namespace
}  // namespace test::groups
