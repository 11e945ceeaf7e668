#pragma once

// The handle through which a trainer reads a unit's weights and writes its gradients.

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <type_traits>
#include <utility>

#include <shardstep/core/element.hpp>
#include <shardstep/core/error.hpp>
#include <shardstep/zero/detail/store/leases.hpp>

namespace shardstep {
namespace detail {

/// A tensor's id, its position in a unit, or its name.
template <class Key>
concept tensor_key = std::same_as<Key, tensor_id> || std::integral<Key> ||
                     std::convertible_to<const Key&, std::string_view>;

}  // namespace detail

/// What a unit's gradients hold when they are opened. `unset` saves a pass over them, for a
/// backward pass that writes every element before it reads it.
enum class gradient_start : std::uint8_t { zero, unset };

/// What a step's gradients came to. It is the same on every rank.
struct gradient_summary {
  /// The global L2 norm of the gradients as they are stored, loss scale included.
  double norm = 0.0;
  /// The first tensor with a NaN or an infinity, if there is one.
  std::optional<tensor_id> non_finite_tensor{};
};

/// The whole tensors of one unit: its weights if `T` is const, else its gradients. The spans it
/// gives start on 64-byte boundaries, and are valid until it is released, reduced or destroyed.
/// After that, or once its optimizer is gone, its members throw `usage_error`.
template <class T>
  requires element_type<std::remove_const_t<T>>
class [[nodiscard]] unit_view {
 public:
  explicit unit_view(detail::lease_ptr held) : lease_(std::move(held)) {}

  /// It can be moved, but not copied.
  unit_view(unit_view&&) noexcept = default;
  unit_view& operator=(unit_view&&) noexcept = default;

  /// The unit that it shows, and the number of its tensors.
  [[nodiscard]] unit_id unit() const { return live().unit; }
  [[nodiscard]] std::size_t size() const { return spec().tensors.size(); }

  /// A tensor by its id, its position in the list that was given to `layout::add_unit`, or its
  /// name. Throws if it is in another unit or of another type, or for the gradient of a frozen
  /// tensor.
  [[nodiscard]] std::span<T> operator[](tensor_id id) const& { return at(position_of(id)); }
  [[nodiscard]] std::span<T> operator[](std::size_t position) const& {
    return at(position_of(position));
  }
  [[nodiscard]] std::span<T> operator[](std::string_view name) const& {
    return at(position_of(name));
  }

  /// A temporary's buffer goes to another unit, so a span from it would change under the caller.
  template <class Key>
  void operator[](Key) const&& = delete;  // Keep the handle in a variable.

  /// The weights of a tensor that has `keep_fp32`, in any precision.
  template <detail::tensor_key Key>
    requires std::is_const_v<T>
  [[nodiscard]] std::span<const float> fp32(const Key& tensor) const& {
    return at<const float>(position_of(tensor));
  }
  template <class Key>
  void fp32(Key) const&& = delete;  // Keep the handle in a variable.

  /// What the layout says about a tensor.
  template <detail::tensor_key Key>
  [[nodiscard]] const tensor_spec& spec_of(const Key& tensor) const {
    return model().tensor(spec().tensors[position_of(tensor)]);
  }

  /// Says that this rank has no gradient for a tensor in this micro-batch, as for an expert that
  /// got no token. Whatever its span holds then counts as zero. See `zero_options::skip_unused`.
  template <detail::tensor_key Key>
    requires(!std::is_const_v<T>)
  void mark_unused(const Key& tensor) {
    const std::size_t position = position_of(tensor);
    lease_->unused[position] = true;
  }

  /// Gives the buffer back before the end of the scope.
  void release() { lease_.reset(); }

  friend const detail::lease& lease_of(const unit_view& view) { return view.live(); }

 private:
  [[nodiscard]] std::size_t position_of(tensor_id id) const {
    if (model().unit_of(id) != unit()) {
      detail::fail("tensor '", model().tensor(id).name, "' is in unit '",
                   model().unit(model().unit_of(id)).name, "', not in '", spec().name, "'");
    }
    return index_of(id) - index_of(spec().tensors.front());
  }
  [[nodiscard]] std::size_t position_of(std::string_view name) const {
    return position_of(model().find_tensor(name));
  }
  template <std::integral Position>
  [[nodiscard]] std::size_t position_of(Position position) const {
    if (static_cast<std::size_t>(position) >= size()) {
      detail::fail("unit '", spec().name, "' has ", size(), " tensors, so none at ", position);
    }
    return static_cast<std::size_t>(position);
  }

  template <class Element = T>
  [[nodiscard]] std::span<Element> at(std::size_t position) const {
    const tensor_spec& tensor = spec_of(position);
    if (tensor.frozen && !std::is_const_v<T>) {
      detail::fail("tensor '", tensor.name, "' is frozen and has no gradient; skip it");
    }
    if (sizeof(Element) != (tensor.keep_fp32 ? sizeof(float) : sizeof(T))) {
      detail::fail("tensor '", tensor.name,
                   tensor.keep_fp32 ? "' has keep_fp32; read it with fp32()"
                                    : "' lacks keep_fp32; read it with []");
    }
    return {reinterpret_cast<Element*>(live().tensors[position]), tensor.size()};
  }

  [[nodiscard]] const detail::lease& live() const {
    if (!lease_) {
      detail::fail("this handle was already released, reduced or moved from; ask for a new one");
    }
    if (lease_->orphaned) {
      detail::fail("this handle has outlived its optimizer; release handles first");
    }
    return *lease_;
  }
  [[nodiscard]] const layout& model() const { return live().split.layout(); }
  [[nodiscard]] const unit_spec& spec() const { return model().unit(unit()); }

  detail::lease_ptr lease_;
};

}  // namespace shardstep
