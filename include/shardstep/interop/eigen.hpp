#pragma once

// Eigen's dense objects as step arguments, and spans as Eigen maps. Nothing here copies an element.
// Link shardstep::eigen.

#include <array>
#include <concepts>
#include <cstddef>
#include <span>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>

#include <Eigen/Core>

#include <shardstep/core/element.hpp>
#include <shardstep/core/error.hpp>
#include <shardstep/steps/norm.hpp>
#include <shardstep/steps/step.hpp>
#include <shardstep/zero/tensor_spec.hpp>

static_assert(EIGEN_VERSION_AT_LEAST(3, 4, 0), "shardstep needs Eigen 3.4 or later; upgrade it");

namespace shardstep {

template <>
struct stored_as<Eigen::bfloat16> {
  using type = bf16;
};
template <>
struct stored_as<Eigen::half> {
  using type = fp16;
};

namespace detail {

template <class Derived>
void require_dense(const Eigen::DenseBase<Derived>& object);

/// A matrix, array, map, block or expression, or a reference to one.
template <class T>
concept eigen_dense = requires(const std::remove_reference_t<T>& object) { require_dense(object); };

template <class T>
using eigen_scalar_t = typename std::remove_cvref_t<T>::Scalar;

template <class T>
concept has_own_memory = (std::remove_cvref_t<T>::Flags & Eigen::DirectAccessBit) != 0;

/// An rvalue Matrix or Array, whose elements are destroyed with it. An rvalue map or block is only
/// a view.
template <class T>
concept temporary_owner =
    !std::is_lvalue_reference_v<T> &&
    std::derived_from<std::remove_cvref_t<T>, typename std::remove_cvref_t<T>::PlainObject>;

template <class T>
concept eigen_buffer =
    has_own_memory<T> && element_type<stored_t<eigen_scalar_t<T>>> && !temporary_owner<T>;

/// Fails to compile, saying why one of `Objects` is no `eigen_buffer`.
template <class... Objects>
void explain_eigen_buffers() {
  if constexpr (!(has_own_memory<Objects> && ...)) {
    static_assert((has_own_memory<Objects> && ...),
                  "shardstep: an Eigen expression has no memory; assign it to a matrix first");
  } else if constexpr ((temporary_owner<Objects> || ...)) {
    static_assert(!(temporary_owner<Objects> || ...),
                  "shardstep: a temporary matrix would not outlive its use; keep it in a variable");
  } else {
    static_assert((eigen_buffer<Objects> && ...),
                  "shardstep: use Eigen objects of float, Eigen::bfloat16 or Eigen::half");
  }
}

template <class T>
inline constexpr bool is_reshaped = false;
template <class Nested, int Rows, int Columns, int Order>
inline constexpr bool is_reshaped<Eigen::Reshaped<Nested, Rows, Columns, Order>> = true;

/// Whether `object` is, or is a view of, a reshaped vector whose elements are not neighbours. Eigen
/// 3.4.0 gives that the wrong outer stride, so it may look contiguous and name other elements.
template <class Dense>
bool reshapes_scattered(const Dense& object) {
  if constexpr (is_reshaped<Dense>) {
    if (object.innerStride() != 1 && object.nestedExpression().size() > 1) {
      return true;
    }
  }
  if constexpr (requires { object.nestedExpression(); }) {
    return reshapes_scattered(object.nestedExpression());
  } else {
    return false;
  }
}

/// Where a dense object's elements lie.
struct eigen_geometry {
  Eigen::Index rows, columns, row_stride, column_stride;

  template <class Dense>
  static eigen_geometry of(const Dense& object) {
    if (reshapes_scattered(object)) {
      fail(
          "an Eigen argument is not contiguous: it is reshaped() from a vector with a stride, such "
          "as a diagonal; pass a whole matrix, or copy it to one");
    }
    return {object.rows(), object.cols(), object.rowStride(), object.colStride()};
  }

  [[nodiscard]] bool is_vector() const { return rows <= 1 || columns <= 1; }

  /// Whether the elements are contiguous in row-major order. A contiguous vector is packed both by
  /// rows and by columns, whatever its type says.
  [[nodiscard]] bool packed_by_rows() const {
    return (columns <= 1 || column_stride == 1) && (rows <= 1 || row_stride == columns);
  }
  [[nodiscard]] bool packed_by_columns() const {
    return eigen_geometry{columns, rows, column_stride, row_stride}.packed_by_rows();
  }

  [[nodiscard]] std::string shape() const { return concat(rows, " x ", columns); }
  [[nodiscard]] const char* order() const { return packed_by_rows() ? "row" : "column"; }
};

/// Checks that the objects are contiguous, and that one index means one element in all of them.
inline void check_geometries(std::span<const eigen_geometry> objects) {
  const eigen_geometry& first = objects.front();
  for (std::size_t i = 0; i < objects.size(); ++i) {
    const eigen_geometry& each = objects[i];
    const Eigen::Index size = each.rows * each.columns;
    if (size != 0 && !each.packed_by_rows() && !each.packed_by_columns()) {
      fail("Eigen argument ", i + 1, " is not contiguous: it is ", each.shape(), " with strides ",
           each.row_stride, " and ", each.column_stride,
           "; pass a whole matrix, or whole columns of a column-major one or rows of a row-major "
           "one");
    }
    // As in Eigen's own assignments, a row vector goes with a column vector.
    if (each.is_vector() && first.is_vector() && size == first.rows * first.columns) {
      continue;
    }
    if (each.rows != first.rows || each.columns != first.columns) {
      fail("Eigen argument ", i + 1, " is ", each.shape(), " but argument 1 is ", first.shape(),
           "; give them one shape");
    }
    if (each.packed_by_rows() != first.packed_by_rows()) {
      fail("Eigen argument ", i + 1, " is ", each.order(), "-major but argument 1 is ",
           first.order(),
           "-major, so their elements would not pair up; give them one storage order");
    }
  }
}

template <class T>
using eigen_element_t =
    std::conditional_t<std::same_as<std::remove_const_t<T>, bf16>, Eigen::bfloat16,
                       std::conditional_t<std::same_as<std::remove_const_t<T>, fp16>, Eigen::half,
                                          std::remove_const_t<T>>>;

/// A row-major map over elements of type `T`, read-only if they are const.
template <class T>
using matrix_map = Eigen::Map<std::conditional_t<
    std::is_const_v<T>,
    const Eigen::Matrix<eigen_element_t<T>, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>,
    Eigen::Matrix<eigen_element_t<T>, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>>>;

template <class T>
using vector_map =
    Eigen::Map<std::conditional_t<std::is_const_v<T>, const Eigen::VectorX<eigen_element_t<T>>,
                                  Eigen::VectorX<eigen_element_t<T>>>>;

}  // namespace detail

/// A tuple of spans over the buffers of one tensor, for `master_weights` or a `tensor_list`. Throws
/// `usage_error` unless all are contiguous, with one shape and one storage order.
template <detail::eigen_dense... Objects>
  requires(sizeof...(Objects) > 0)
[[nodiscard]] auto spans_of(Objects&&... objects) {
  if constexpr ((detail::eigen_buffer<Objects> && ...)) {
    detail::check_geometries(std::array{detail::eigen_geometry::of(objects)...});
    return std::tuple{std::span{objects.data(), static_cast<std::size_t>(objects.size())}...};
  } else {
    detail::explain_eigen_buffers<Objects...>();
    // Something to unpack, so that the assertion stays the only error.
    return std::array<std::span<float>, sizeof...(Objects)>{};
  }
}

/// `step` on the `spans_of` Eigen objects.
template <class Device, class Rule, detail::eigen_dense Weights, detail::eigen_dense Gradient,
          detail::eigen_dense... States>
void step(const Device& device, const Rule& rule, const step_context& context, Weights&& weights,
          const Gradient& gradient, States&&... states) {
  std::apply([&](auto... spans) { shardstep::step(device, rule, context, spans...); },
             spans_of(std::forward<Weights>(weights), gradient, std::forward<States>(states)...));
}

/// This also gives `grad_norm` of an Eigen object.
template <compute_device Device, detail::eigen_dense Gradient>
[[nodiscard]] squared_norm sum_squares(const Device& device, const Gradient& gradient) {
  return sum_squares(device, std::get<0>(spans_of(gradient)));
}

/// A tensor of a `unit_view`, or any other span, as a column vector. It is valid as long as the
/// span is. `bf16` and `fp16` appear as Eigen::bfloat16 and Eigen::half.
template <detail::readable_span Span>
[[nodiscard]] auto as_vector(Span elements) {
  using map = detail::vector_map<typename Span::element_type>;
  return map(reinterpret_cast<typename map::PointerType>(elements.data()),
             static_cast<Eigen::Index>(elements.size()));
}

/// The same as a matrix, with the tensor's `shape` or with `{rows, columns}`. It is row-major, like
/// the tensors in checkpoints.
template <detail::readable_span Span>
[[nodiscard]] auto as_matrix(Span elements, const tensor_shape& shape) {
  if (shape.extents().size() != 2) {
    detail::fail("the shape ", shape.text(),
                 " is not a matrix's; pass {rows, columns}, or use as_vector");
  }
  if (shape.size() != elements.size()) {
    detail::fail("the shape ", shape.text(), " has ", shape.size(), " elements but the span has ",
                 elements.size(), "; pass the shape of this tensor");
  }
  return detail::matrix_map<typename Span::element_type>(
      as_vector(elements).data(), static_cast<Eigen::Index>(shape.extents()[0]),
      static_cast<Eigen::Index>(shape.extents()[1]));
}

}  // namespace shardstep
