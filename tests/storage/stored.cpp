#include "storage/stored.hpp"

#include <algorithm>
#include <stdexcept>
#include <type_traits>
#include <variant>

#include <shardstep/steps.hpp>

#include "storage/mixes.hpp"

namespace test {
namespace {

namespace ss = shardstep;

template <class T>
std::span<T> part_of(std::vector<std::byte>& array, ss::index_range range) {
  if constexpr (std::is_same_v<T, ss::moment_block>) {
    range = {T::count_for(range.begin), T::count_for(range.end)};
  }
  return {reinterpret_cast<T*>(array.data()) + range.begin, range.size()};
}

template <class T>
void narrow(const floats& values, std::span<T> to) {
  std::ranges::transform(values, to.begin(), [](float value) { return static_cast<T>(value); });
}

template <class T>
floats widened(std::span<T> from) {
  return {from.begin(), from.end()};
}

template <class T>
floats state_from(std::size_t number, std::size_t size, std::span<T> first,
                  std::span<T> second = {}) {
  if constexpr (std::is_same_v<T, ss::moment_block>) {
    floats values(size);
    for (std::size_t i = 0; i < size; ++i) {
      const ss::moment_block& block = first[i / T::size];
      values[i] = number == 0 ? block.momentum(i % T::size) : block.variance(i % T::size);
    }
    return values;
  } else {
    return widened(number == 0 ? first : second);
  }
}

}  // namespace

std::string name_of(storages kind) {
  return std::array{"fp32", "split", "pure bf16", "compact", "fp16 alone", "a master with blocks"}
      .at(static_cast<std::size_t>(kind));
}

/// Calls `use(rule, weights, gradient, states...)`.
template <class Use>
void stored::with_buffers(ss::index_range range, Use use) const {
  const auto in = [&]<class Rule, class Precision>(const Rule& rule, Precision /*policy*/) {
    using storage = typename Precision::weights;
    const auto weights = [&] {
      const auto working = part_of<typename Precision::working>(arrays_[0], range);
      if constexpr (ss::element_type<storage>) {
        return working;
      } else {
        using extra = typename ss::detail::weight_access<storage>::extra_type;
        return storage{working, part_of<extra>(arrays_[1], range)};
      }
    }();
    const auto gradient = part_of<typename Precision::gradient>(arrays_[2], range);
    using state = ss::detail::storage_for_states<typename Precision::state, Rule::state_count>;
    if constexpr (ss::detail::state_arrays<state, Rule::state_count> == 1) {
      use(rule, weights, gradient, part_of<state>(arrays_[3], range));
    } else {
      use(rule, weights, gradient, part_of<state>(arrays_[3], range),
          part_of<state>(arrays_[4], range));
    }
  };
  const auto with_any_rule = [&](auto policy) {
    std::visit([&](const auto& rule) { in(rule, policy); }, rule_);
  };
  switch (kind_) {
    case storages::fp32:
      return with_any_rule(ss::precision::fp32{});
    case storages::split:
      return with_any_rule(ss::precision::split{});
    case storages::pure_bf16:
      return with_any_rule(ss::precision::pure_bf16{});
    case storages::compact:
      return with_any_rule(ss::precision::compact{});
    case storages::fp16_alone:
      return in(std::get<ss::adamw>(rule_), fp16_alone{});
    case storages::master_with_blocks:
      return in(std::get<ss::adamw>(rule_), master_with_blocks{});
  }
}

stored::stored(storages kind, const ss::any_rule& rule, const floats& weights)
    : kind_(kind), rule_(rule), size_(weights.size()) {
  arrays_.fill(std::vector<std::byte>(sizeof(float) * size_ + 2 * sizeof(ss::moment_block)));
  with_buffers({0, size_}, [&](const auto& /*rule*/, auto to, auto... /*others*/) {
    if constexpr (requires { to.remainder; }) {
      to.write(weights);
    } else if constexpr (requires { to.master; }) {
      narrow(weights, to.master);
      narrow(weights, to.working);
    } else {
      narrow(weights, to);
    }
  });
}

stored stored::in_fp32() const {
  stored wide(storages::fp32, rule_, weights());
  with_buffers({0, size_}, [&](const auto& /*rule*/, auto /*weights*/, auto gradient,
                               auto... /*states*/) { wide.set_gradient(widened(gradient)); });
  for (std::size_t k = 0; k < state_count(); ++k) {
    narrow(state(k), part_of<float>(wide.arrays_.at(3 + k), {0, size_}));
  }
  return wide;
}

void stored::set_gradient(const floats& values) {
  if (values.size() != size_) {
    throw std::logic_error("the gradient has another length");
  }
  with_buffers({0, size_}, [&](const auto& /*rule*/, auto /*weights*/, auto gradient,
                               auto... /*states*/) { narrow(values, gradient); });
}

void stored::step(const ss::step_context& context, const ss::cpu<>& on,
                  std::optional<ss::index_range> range) {
  with_buffers(range.value_or(ss::index_range{0, size_}),
               [&](const auto& rule, auto... buffers) { ss::step(on, rule, context, buffers...); });
}

void stored::step_list(std::span<stored> tensors, const ss::step_context& context) {
  ss::tensor_list<ss::adamw, ss::precision::pure_bf16> list;
  for (stored& tensor : tensors) {
    const auto array = [&](std::size_t k) {
      return part_of<ss::bf16>(tensor.arrays_.at(k), {0, tensor.size_});
    };
    list.add(array(0), array(2), array(3), array(4));
  }
  ss::step(ss::cpu<>{}, std::get<ss::adamw>(tensors.front().rule_), context, list);
}

floats stored::weights() const {
  floats values(size_);
  with_buffers({0, size_}, [&](const auto& /*rule*/, auto from, auto... /*others*/) {
    if constexpr (requires { from.remainder; }) {
      from.read(values);
    } else if constexpr (requires { from.master; }) {
      values = widened(from.master);
    } else {
      values = widened(from);
    }
  });
  return values;
}

floats stored::working() const {
  floats values;
  with_buffers({0, size_}, [&](const auto& /*rule*/, auto from, auto... /*others*/) {
    if constexpr (requires { from.working; }) {
      values = widened(from.working);
    } else {
      values = widened(from);
    }
  });
  return values;
}

floats stored::state(std::size_t number) const {
  floats values;
  with_buffers({0, size_}, [&](const auto& /*rule*/, auto /*weights*/, auto /*gradient*/,
                               auto... states) { values = state_from(number, size_, states...); });
  return values;
}

std::size_t stored::state_count() const {
  return std::visit([]<class Rule>(const Rule& /*rule*/) { return Rule::state_count; }, rule_);
}

bool stored::has_blocks() const {
  return state_count() == 2 &&
         (kind_ == storages::compact || kind_ == storages::master_with_blocks);
}

}  // namespace test
