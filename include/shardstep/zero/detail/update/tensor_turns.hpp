#pragma once

// What differs from one tensor to the next in a step: whether it is left alone, how many steps it
// has had, and LAMB's trust ratio. All of it is the same on every rank.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include <shardstep/zero/detail/exchange/norms_over_ranks.hpp>
#include <shardstep/zero/detail/store/gradient_sums.hpp>
#include <shardstep/zero/detail/update/updater.hpp>

namespace shardstep::detail {

class tensor_turns {
 public:
  tensor_turns(const array_table& table, const engine_setup& setup, const rule_set& rules,
               const checked_queue& queue)
      : places_(table.places), ranks_(*setup.topology), rules_(rules), queue_(queue) {
    for (const tensor_id tensor : places_.model.tensors()) {
      const tensor_spec& spec = places_.model.tensor(tensor);
      if (!spec.frozen && rules[spec.group].has_trust_ratio) {
        measured_.push_back(tensor);
      }
    }
    if (setup.options.skip_unused || !measured_.empty()) {
      turns_.resize(places_.model.tensors().size());
    }
  }

  [[nodiscard]] std::span<const tensor_turn> all() const { return turns_; }

  /// How many of the optimizer's updates so far have left a tensor alone.
  [[nodiscard]] std::int64_t missed_steps(tensor_id tensor) const {
    const tensor_turn turn = turns_.empty() ? tensor_turn{} : turns_[index_of(tensor)];
    return turn.missed_steps + (turn.is_idle ? 1 : 0);
  }
  void set_missed_steps(tensor_id tensor, std::int64_t missed) {
    if (missed != missed_steps(tensor)) {
      turns_.resize(places_.model.tensors().size());
      turns_[index_of(tensor)] = {missed};
    }
  }

  /// Begins an update, which leaves alone the tensors that no rank has used.
  void begin(const gradient_sums& gradients) {
    for (std::size_t i = 0; i < turns_.size(); ++i) {
      turns_[i] = {missed_steps(tensor_id{i}), !gradients.is_used(tensor_id{i})};
    }
  }

  /// Collective. Sets the trust ratios, from the norms of whole tensors.
  void find_trust_ratios(updater& pieces, const step_context& context) {
    if (measured_.empty()) {
      return;
    }
    std::vector<trust_norms> mine(turns_.size());
    pieces.measure({context, turns_}, mine);
    std::vector<squared_norm> squares;
    for (const tensor_id tensor : measured_) {
      squares.push_back(mine[index_of(tensor)].weights);
      squares.push_back(mine[index_of(tensor)].direction);
    }
    const std::vector<double> norms = norms_of_whole(std::move(squares));
    for (std::size_t i = 0; i < measured_.size(); ++i) {
      turns_[index_of(measured_[i])].trust_ratio =
          rules_[places_.model.tensor(measured_[i]).group].trust_ratio(norms[2 * i],
                                                                       norms[(2 * i) + 1]);
    }
  }

 private:
  /// At stage 0 a rank has measured whole tensors already.
  [[nodiscard]] std::vector<double> norms_of_whole(std::vector<squared_norm> squares) const {
    if (places_.stage.shards_states()) {
      return norms_over_ranks(queue_, ranks_, std::move(squares));
    }
    std::vector<double> norms(squares.size());
    std::ranges::transform(squares, norms.begin(), &squared_norm::norm);
    return norms;
  }

  const placement& places_;
  const topology& ranks_;
  const rule_set& rules_;
  const checked_queue& queue_;
  /// The tensors whose rule has a trust ratio.
  std::vector<tensor_id> measured_;
  /// Of the latest update. It is empty for as long as all tensors have been treated alike.
  std::vector<tensor_turn> turns_;
};

}  // namespace shardstep::detail
