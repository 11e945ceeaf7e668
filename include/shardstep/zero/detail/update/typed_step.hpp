#pragma once

// The one place in ZeRO where arrays get their types back, and so all that is compiled again for
// each pair of a rule and a precision.

#include <cstddef>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include <shardstep/cpu/backend.hpp>
#include <shardstep/rules/muon.hpp>
#include <shardstep/steps/tensor_list.hpp>
#include <shardstep/zero/detail/update/rule_ops.hpp>

namespace shardstep::detail {

template <class Device>
concept cpu_device = requires(Device device) { device.active_isa(); };

/// Some pieces as a device's kernels take them. It does not depend on the rule.
template <class Precision, std::size_t StateCount, class Device>
class typed_pieces {
 public:
  typed_pieces(const Device& given, const piece_list& pieces, const step_site& site)
      : device(given.shared_by(site.ranks_in_process)),
        table(table_of(pieces, site.first_state)),
        placed(backend<Device>::place(device, table, site.memory)),
        is_staged_(site.is_staged) {
    if constexpr (cpu_device<Device>) {
      // An ISA that cannot run is refused now, and not after the first backward pass.
      static_cast<void>(device.active_isa());
    }
    for (const piece_memory& piece : pieces) {
      pieces_.push_back({index_of(piece.tensor), piece.factors.lr_factor,
                         reinterpret_cast<float*>(piece.starts[step_array::ema])});
    }
  }

  [[nodiscard]] std::size_t tensor_of(std::size_t entry) const { return pieces_[entry].tensor; }

  /// Brings the `table` up to date, but not the `placed` one.
  void take(std::span<const tensor_turn> turns) {
    for (std::size_t i = 0; i < pieces_.size() && !turns.empty(); ++i) {
      const tensor_turn& turn = turns[tensor_of(i)];
      table.entries[i].factors.lr_factor = pieces_[i].lr_factor * turn.trust_ratio;
      table.entries[i].missed_steps = turn.missed_steps;
      table.entries[i].is_idle = turn.is_idle;
    }
  }

  /// What follows the rule's own work, for idle pieces too.
  void finish(float ema_rate) const {
    for (std::size_t i = 0; i < pieces_.size(); ++i) {
      const auto& weights = table.entries[i].view.weights;
      const std::size_t size = table.gradients.blocks.spans()[i].size();
      if constexpr (cpu_device<Device> && std::is_same_v<extra, float>) {
        if (is_staged_ && table.entries[i].is_idle) {
          backend<Device>::convert(device, weights.master, weights.working, size);
        }
      }
      if (pieces_[i].ema != nullptr) {
        backend<Device>::update_ema(
            device, ema_update<typename Precision::weights>{weights, pieces_[i].ema, ema_rate},
            size);
      }
    }
  }

  Device device;
  tensor_table<Precision, StateCount> table;
  typename backend<Device>::template placed_table<Precision, StateCount> placed;

 private:
  using extra = typename weight_access<typename Precision::weights>::extra_type;
  using state = typename Precision::state;

  struct piece_facts {
    std::size_t tensor;
    double lr_factor;
    float* ema;
  };

  static tensor_table<Precision, StateCount> table_of(const piece_list& pieces,
                                                      std::size_t first_state) {
    tensor_table<Precision, StateCount> made;
    for (const piece_memory& piece : pieces) {
      tensor_view<Precision, StateCount> view{};
      auto* working =
          reinterpret_cast<typename Precision::working*>(piece.starts[step_array::working]);
      if constexpr (std::is_void_v<extra>) {
        view.weights = {working};
      } else {
        view.weights = {working, reinterpret_cast<extra*>(piece.starts[step_array::master])};
      }
      view.gradient =
          reinterpret_cast<const typename Precision::gradient*>(piece.starts[step_array::gradient]);
      for (std::size_t k = 0; k != state_arrays<state, StateCount>; ++k) {
        view.states.arrays[k] = reinterpret_cast<state*>(piece.starts[first_state + k]);
      }
      made.add({view, piece.factors, piece.origin}, piece.position.size());
    }
    return made;
  }

  std::vector<piece_facts> pieces_;
  bool is_staged_;
};

template <class Rule, class Precision, class Device>
class typed_step final : public bound_step {
 public:
  typed_step(const Rule& rule, const Device& device, const piece_list& pieces,
             const step_site& site)
      : rule_(rule), pieces_(device, pieces, site) {}

  void measure([[maybe_unused]] const step_inputs& inputs,
               [[maybe_unused]] std::span<trust_norms> norms) override {
    if constexpr (has_trust_ratio<Rule>) {
      pieces_.take(inputs.turns);
      std::vector<trust_norms> mine(pieces_.table.entries.size());
      backend<Device>::measure(pieces_.device, rule_, inputs.context, pieces_.table, mine);
      for (std::size_t i = 0; i < mine.size(); ++i) {
        norms[pieces_.tensor_of(i)].weights += mine[i].weights;
        norms[pieces_.tensor_of(i)].direction += mine[i].direction;
      }
    }
  }

  void run(const step_inputs& inputs) override {
    if (!inputs.turns.empty()) {
      pieces_.take(inputs.turns);
      backend<Device>::rewrite(pieces_.device, pieces_.placed, pieces_.table);
    }
    step_context context = inputs.context;
    // Muon's orthogonalised direction has taken the gradient's place, and needs no scaling.
    context.grad_scale = is_matrix_rule<Rule> ? 1.0 : context.grad_scale;
    backend<Device>::update(pieces_.device, weight_pass(rule_), context, pieces_.placed);
    pieces_.finish(inputs.ema_rate);
  }

 private:
  static constexpr std::size_t states =
      std::remove_cvref_t<decltype(weight_pass(std::declval<const Rule&>()))>::state_count;

  const Rule& rule_;
  typed_pieces<precision_for_states<Precision, states>, states, Device> pieces_;
};

/// It returns a plain pointer because a `unique_ptr` would be compiled for each of dozens of types.
template <class Rule, class Precision, class Device>
bound_step* new_step(const Rule& rule, const Device& device, const piece_list& pieces,
                     const step_site& site) {
  using accumulated = typename Precision::template with_gradient<float>;
  if constexpr (!std::is_same_v<Precision, accumulated>) {
    if (site.accumulated) {
      return new_step<Rule, accumulated>(rule, device, pieces, site);
    }
  }
  if constexpr (!cpu_device<Device>) {
    if (site.host_threads) {
      return new_step<Rule, Precision>(rule, cpu<>{*site.host_threads}, pieces, site);
    }
  }
  return new typed_step<Rule, Precision, Device>(rule, device, pieces, site);
}

}  // namespace shardstep::detail
