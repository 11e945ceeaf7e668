#pragma once

// Which matrices a tensor holds, for a rule that works on whole ones.

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include <shardstep/core/error.hpp>
#include <shardstep/core/tensor_shape.hpp>

namespace shardstep {

/// How Muon reads a tensor. With two dimensions it is a matrix, and with three a batch of matrices,
/// such as a layer's experts. With more it is a convolution's [outputs, all the rest].
struct matrix_form {
  /// Whether a matrix is stored as [inputs, outputs], as GPT-2's are, and not the other way round.
  bool inputs_first = false;
  /// The outputs of each matrix that is fused in it, such as the queries, keys and values. Each is
  /// orthogonalised alone. Empty: there is one.
  std::vector<std::size_t> splits{};

  friend bool operator==(const matrix_form&, const matrix_form&) = default;
};

namespace detail {

inline std::string describe(const matrix_form& form) {
  return concat(form.inputs_first ? "[in, out]" : "[out, in]",
                form.splits.empty() ? "" : " split into " + list_text(form.splits));
}

/// A tensor as `count` row-major matrices, end to end.
struct matrix_batch {
  std::size_t count;
  std::size_t rows;
  std::size_t columns;

  [[nodiscard]] std::size_t matrix_size() const { return rows * columns; }
};

/// Throws unless a tensor of this shape has this form. The error names `tensor`.
inline matrix_batch matrices_of(std::string_view tensor, const tensor_shape& shape,
                                const matrix_form& form) {
  const std::vector<std::size_t>& extents = shape.extents();
  if (extents.size() < 2) {
    fail("muon needs a matrix, but ", tensor, " has the shape ", shape.text(),
         "; give it another rule, such as adamw");
  }
  const matrix_batch batch =
      extents.size() == 3
          ? matrix_batch{extents[0], extents[1], extents[2]}
          : matrix_batch{1, extents[0], extents[0] == 0 ? 0 : shape.size() / extents[0]};
  const std::size_t outputs = form.inputs_first ? batch.columns : batch.rows;
  std::size_t left = outputs;
  bool fits = true;
  for (const std::size_t split : form.splits) {
    fits = fits && split > 0 && split <= left;
    left -= split;
  }
  if (!form.splits.empty() && (!fits || left != 0)) {
    fail(tensor, " of shape ", shape.text(), " has ", outputs, " outputs, but the splits ",
         list_text(form.splits), "; give counts above 0 that add up to the outputs",
         form.inputs_first ? "" : ", or set inputs_first");
  }
  return batch;
}

}  // namespace detail
}  // namespace shardstep
