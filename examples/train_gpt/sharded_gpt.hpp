// The model, joined to the shardstep optimizer that holds its weights.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include <shardstep/shardstep.hpp>

#include "corpus.hpp"
#include "fp32_room.hpp"
#include "model/architecture.hpp"
#include "model/gpt.hpp"
#include "recipe.hpp"
#include "settings.hpp"

namespace train_gpt {

/// GPT-2's tensors, as shardstep knows them.
struct gpt_layout {
  /// With Muon, the linear layers' weights are in group 0 and all else is in group 1.
  gpt_layout(const gpt_config& config, bool with_muon);

  ss::layout layout;
  ss::unit_id outer{};
  std::vector<ss::unit_id> blocks;
  std::vector<tensor_description> tensors;  ///< In layout order.
};

/// One rank's view of the model. Whatever touches the weights is collective: all ranks make the
/// same calls in the same order, each with its own tokens.
class sharded_gpt {
 public:
  /// With --model it has no weights until they are loaded.
  sharded_gpt(const settings& run, const recipe& chosen, ss::communicator_ref ranks,
              const ss::cpu<>& device);

  /// Runs a micro-batch forward and backward, hands its gradients over, and returns its loss.
  double accumulate_gradients(const batch& tokens);

  /// Updates the weights from the mean gradient of the `micro_batches` since the last step.
  ss::step_report step(std::size_t micro_batches);

  double loss(const batch& tokens);
  std::vector<float> next_log_probabilities(std::span<const token> sequence);

  /// 16 hex digits: FNV-1a over the little-endian bytes of the fp32 weights, in layout order.
  std::string weights_hash();

  [[nodiscard]] ss::any_optimizer<>& optimizer() { return optimizer_; }
  [[nodiscard]] std::size_t parameters() const { return units_.layout.parameters(); }
  [[nodiscard]] ss::memory_plan memory() const { return optimizer_.memory(); }
  [[nodiscard]] std::string file_io() const { return optimizer_.file_io(); }
  [[nodiscard]] std::string exchange() const { return optimizer_.exchange(); }
  [[nodiscard]] ss::traffic_counters traffic() const { return optimizer_.traffic(); }

 private:
  /// Gathers a unit, and calls `use(weights)`.
  template <class Use>
  void with_weights(ss::unit_id unit, Use use);
  /// Opens a unit's gradients, calls `fill(grads)`, and reduces them.
  template <class Fill>
  void with_gradients(ss::unit_id unit, Fill fill);

  void forward_blocks(std::span<const token> inputs, std::size_t length);
  void forward(std::span<const token> inputs, std::size_t length);

  gpt_layout units_;
  ss::any_optimizer<> optimizer_;
  gpt<float> model_;
  fp32_room room_;
};

}  // namespace train_gpt
