#pragma once

// Weights alone, from and to the safetensors files that other frameworks use.

#include <cstddef>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include <shardstep/zero/sharded_optimizer.hpp>

namespace shardstep {

/// Gives a tensor's name in a file from its name in the layout. Empty: they are the same.
using tensor_renamer = std::function<std::string(const std::string&)>;

/// Chooses some of a layout's tensors.
using tensor_filter = std::function<bool(const tensor_spec&)>;

/// Every rank passes the same options.
struct load_weights_options {
  tensor_renamer name_in_file{};
  /// Whether tensors that the file lacks, such as a new head, keep what `initialize` gave.
  bool allow_missing = false;
  /// The same for some tensors only, such as adapters. Any other that the file lacks is an error,
  /// whatever `allow_missing` says.
  tensor_filter may_be_missing{};
  /// Tensors that may have more rows here than in the file, such as an embedding with new tokens.
  /// The rows at the end keep what `initialize` gave.
  tensor_filter may_gain_rows{};
};

struct loaded_weights {
  /// Tensors of the layout that the file lacks, and tensors of the file that the layout lacks.
  std::vector<std::string> missing;
  std::vector<std::string> unused;
};

/// Every rank passes the same options.
struct export_options {
  tensor_renamer name_in_file{};
  /// The tensors to write. Empty: all of them.
  tensor_filter include{};
  /// If the tensors take more than this, "model.safetensors" becomes the files
  /// "model-00001-of-00003.safetensors" and so on, with an index. 0: there is no limit.
  std::size_t max_file_bytes = 0;
};

/// One tensor of a file.
struct listed_tensor {
  std::string name;
  tensor_shape shape;
  /// As safetensors spells it, such as "BF16". It is empty for a checkpoint's.
  std::string dtype;
};

namespace detail {

loaded_weights load_weights_into(engine& optimizer, const std::filesystem::path& path,
                                 const load_weights_options& options);
void export_from(engine& optimizer, const std::filesystem::path& file, format element,
                 const export_options& options);

}  // namespace detail

/// Collective. Sets the weights, as `initialize` does, from a safetensors file, a Hugging Face
/// index of several, a folder that has either under its usual name, or a checkpoint. Each rank
/// reads only its share. Names, shapes, types and ranges are checked before anything changes,
/// and so is that every rank finds the same bytes.
template <zero_optimizer Optimizer>
loaded_weights load_weights(Optimizer& optimizer, const std::filesystem::path& path,
                            const load_weights_options& options = {}) {
  return detail::load_weights_into(engine_of(optimizer), path, options);
}

/// Collective. Writes the full-precision weights, rounded to `Element`, as one ordinary safetensors
/// file, or several. They replace any files of their names only once all are whole. A tensor that
/// has `keep_fp32` is not rounded.
template <element_type Element = float, zero_optimizer Optimizer>
void export_weights(Optimizer& optimizer, const std::filesystem::path& file,
                    const export_options& options = {}) {
  detail::export_from(engine_of(optimizer), file, detail::format_of<Element>, options);
}

/// The tensors at any path that `load_weights` takes, from the headers alone. They are in the order
/// of their names, with "layers.2" before "layers.10". Not collective.
[[nodiscard]] std::vector<listed_tensor> list_tensors(const std::filesystem::path& path);

}  // namespace shardstep

#if !defined(SHARDSTEP_DETAIL_COMPILED_IO)
#include <shardstep/io/detail/export_weights.ipp>
#include <shardstep/io/detail/list_tensors.ipp>
#include <shardstep/io/detail/load_weights.ipp>
#endif
