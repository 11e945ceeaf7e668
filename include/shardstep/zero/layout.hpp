#pragma once

// The description of a model: its tensors, and the units in which they are gathered and reduced.

#include <cstddef>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <shardstep/core/blocks.hpp>
#include <shardstep/core/error.hpp>
#include <shardstep/rules/rule.hpp>
#include <shardstep/zero/tensor_spec.hpp>

namespace shardstep {

/// Units and tensors are each numbered from 0, in the order in which they were added.
enum class unit_id : std::size_t {};
enum class tensor_id : std::size_t {};

[[nodiscard]] constexpr std::size_t index_of(unit_id id) { return static_cast<std::size_t>(id); }
[[nodiscard]] constexpr std::size_t index_of(tensor_id id) { return static_cast<std::size_t>(id); }

/// Some consecutive elements of one tensor.
struct piece {
  tensor_id tensor;
  index_range range;
};

/// Tensors that are used together, such as one transformer block: what is gathered and reduced.
struct unit_spec {
  std::string name;
  std::vector<tensor_id> tensors;
};

#if defined(SHARDSTEP_DETAIL_COMPILED_ZERO)
/// Strings and vectors cross into the compiled bodies, and flags such as _GLIBCXX_DEBUG change
/// their layout. They change this symbol's name too, which turns a mismatch into a link error.
namespace detail {
void build_with_the_library_flags_of_the_kernels(const std::vector<std::string>& /*probe*/);
[[gnu::used]] static constexpr auto* same_abi = &build_with_the_library_flags_of_the_kernels;
}  // namespace detail
#endif

/// A model's tensors, grouped into units. It describes memory and holds none.
class layout {
 public:
  /// Appends a unit. A tied tensor is listed once, in one unit.
  unit_id add_unit(std::string name, std::vector<tensor_spec> tensors) {
    check_new_unit(name, tensors);
    const unit_id id{units_.size()};
    unit_spec added{std::move(name), {}};
    for (tensor_spec& spec : tensors) {
      const tensor_id tensor{tensors_.size()};
      added.tensors.push_back(tensor);
      tensor_ids_.push_back(tensor);
      tensors_by_name_.emplace(spec.name, tensor);
      parameters_ += spec.size();
      trainable_parameters_ += spec.frozen ? 0 : spec.size();
      tensors_.push_back({std::move(spec), id});
    }
    units_by_name_.emplace(added.name, id);
    units_.push_back(std::move(added));
    unit_ids_.push_back(id);
    return id;
  }

  /// All ids, in the order in which they were added.
  [[nodiscard]] const std::vector<unit_id>& units() const { return unit_ids_; }
  [[nodiscard]] const std::vector<tensor_id>& tensors() const { return tensor_ids_; }

  /// These throw `usage_error` if the id is not of this layout.
  [[nodiscard]] const unit_spec& unit(unit_id id) const { return at(units_, index_of(id), "unit"); }
  [[nodiscard]] const tensor_spec& tensor(tensor_id id) const {
    return at(tensors_, index_of(id), "tensor").spec;
  }
  [[nodiscard]] unit_id unit_of(tensor_id id) const {
    return at(tensors_, index_of(id), "tensor").unit;
  }

  /// These throw `usage_error` if there is no such name.
  [[nodiscard]] unit_id find_unit(std::string_view name) const {
    return find(units_by_name_, name, "unit");
  }
  [[nodiscard]] tensor_id find_tensor(std::string_view name) const {
    return find(tensors_by_name_, name, "tensor");
  }

  /// Elements in all tensors, and in those that are not frozen.
  [[nodiscard]] std::size_t parameters() const { return parameters_; }
  [[nodiscard]] std::size_t trainable_parameters() const { return trainable_parameters_; }

 private:
  template <class Id>
  using name_index = std::map<std::string, Id, std::less<>>;

  struct placed_spec {
    tensor_spec spec;
    unit_id unit;
  };

  void check_new_unit(const std::string& name, const std::vector<tensor_spec>& tensors) const {
    if (name.empty() || units_by_name_.contains(name)) {
      detail::fail("cannot add a unit named '", name, "'; each unit needs a name of its own");
    }
    name_index<bool> added;
    std::size_t total = parameters_;
    for (const tensor_spec& spec : tensors) {
      if (spec.name.empty() || tensors_by_name_.contains(spec.name) ||
          !added.emplace(spec.name, true).second) {
        detail::fail("cannot add a tensor named '", spec.name, "' to unit '", name,
                     "'; each tensor needs a name of its own, and a tied tensor is listed once");
      }
      if (!detail::is_utf8(spec.name)) {
        detail::fail("the name of tensor '", spec.name,
                     "' is not UTF-8, so no checkpoint could hold it; convert it");
      }
      if (spec.keep_fp32 && !spec.frozen) {
        detail::fail("tensor '", spec.name, "' has keep_fp32, which is only for frozen tensors; ",
                     "freeze it, or leave it in the working type");
      }
      detail::check_factors(detail::concat("tensor '", spec.name, "'"),
                            {spec.lr_factor, spec.decay_factor});
      total += spec.size();
      if (total > detail::most_elements) {
        detail::fail("tensor '", spec.name, "' takes the layout past 2^56 elements");
      }
    }
  }

  template <class T>
  static const T& at(const std::vector<T>& all, std::size_t index, const char* kind) {
    if (index >= all.size()) {
      detail::fail("there is no ", kind, " ", index, " in a layout of ", all.size(),
                   "; use the ids that this layout gave");
    }
    return all[index];
  }

  template <class Id>
  static Id find(const name_index<Id>& index, std::string_view name, const char* kind) {
    const auto found = index.find(name);
    if (found == index.end()) {
      detail::fail("the layout has no ", kind, " named '", name, "'");
    }
    return found->second;
  }

  std::vector<unit_spec> units_;
  std::vector<placed_spec> tensors_;
  std::vector<unit_id> unit_ids_;
  std::vector<tensor_id> tensor_ids_;
  name_index<unit_id> units_by_name_;
  name_index<tensor_id> tensors_by_name_;
  std::size_t parameters_ = 0;
  std::size_t trainable_parameters_ = 0;
};

}  // namespace shardstep
