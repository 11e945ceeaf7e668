#pragma once

// The one place in ZeRO where arrays get their types back, and so all that is compiled again for
// each pair of a rule and a precision.

#include <cstddef>
#include <memory>
#include <memory_resource>
#include <type_traits>

#include <shardstep/steps/device.hpp>
#include <shardstep/steps/tensor_list.hpp>
#include <shardstep/zero/pieces.hpp>

namespace shardstep::detail {

template <class Precision, std::size_t StateCount>
tensor_table<Precision, StateCount> table_of_pieces(const piece_list& pieces) {
  using weights = weight_access<typename Precision::weights>;
  using state = typename Precision::state;

  tensor_table<Precision, StateCount> table;
  for (const piece_memory& piece : pieces) {
    tensor_view<Precision, StateCount> view{};
    auto* working =
        reinterpret_cast<typename Precision::working*>(piece.starts[step_array::working]);
    if constexpr (std::is_void_v<typename weights::extra_type>) {
      view.weights = {working};
    } else {
      view.weights = {working, reinterpret_cast<typename weights::extra_type*>(
                                   piece.starts[step_array::extra])};
    }
    view.gradient =
        reinterpret_cast<const typename Precision::gradient*>(piece.starts[step_array::gradient]);
    for (std::size_t k = 0; k != state_arrays<state, StateCount>; ++k) {
      view.states.arrays[k] = reinterpret_cast<state*>(piece.starts[step_array::first_state + k]);
    }
    table.add({view, piece.factors, piece.origin}, piece.position.size());
  }
  return table;
}

/// A step over some pieces. Its arguments are checked by whoever runs it.
template <class Rule, class Device>
class prepared_step {
 public:
  prepared_step() = default;
  prepared_step(const prepared_step&) = delete;
  prepared_step(prepared_step&&) = delete;
  prepared_step& operator=(const prepared_step&) = delete;
  prepared_step& operator=(prepared_step&&) = delete;
  virtual ~prepared_step() = default;

  virtual void run(const Device& device, const Rule& rule, const step_context& context) const = 0;
};

template <class Rule, class Precision, class Device>
class typed_step final : public prepared_step<Rule, Device> {
 public:
  typed_step(const Device& device, const piece_list& pieces, std::pmr::memory_resource* memory)
      : table_(backend<Device>::place(device, table_of_pieces<Precision, Rule::state_count>(pieces),
                                      memory)) {}

  void run(const Device& device, const Rule& rule, const step_context& context) const override {
    backend<Device>::update(device, rule, context, table_);
  }

 private:
  typename backend<Device>::template placed_table<Precision, Rule::state_count> table_;
};

template <class Rule, class Device>
using step_pointer = std::unique_ptr<const prepared_step<Rule, Device>>;

/// `memory` is the device's.
template <class Rule, class Device>
using step_maker = step_pointer<Rule, Device> (*)(const Device&, const piece_list&,
                                                  std::pmr::memory_resource* memory);

template <class Rule, class Precision, class Device>
step_pointer<Rule, Device> make_step(const Device& device, const piece_list& pieces,
                                     std::pmr::memory_resource* memory) {
  // Not make_unique, which would compile a unique_ptr for each of dozens of types.
  return step_pointer<Rule, Device>(
      new typed_step<Rule, Precision, Device>(device, pieces, memory));
}

}  // namespace shardstep::detail
