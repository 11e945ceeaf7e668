#pragma once

// Weights alone, from and to the safetensors files that other frameworks use.

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include <shardstep/zero/sharded_optimizer.hpp>

namespace shardstep {

/// Gives a tensor's name in a file from its name in the layout. Empty: they are the same.
using tensor_renamer = std::function<std::string(const std::string&)>;

/// Every rank passes the same options.
struct load_weights_options {
  tensor_renamer name_in_file{};
  /// Whether tensors that the file lacks, such as a new head, keep what `initialize` gave.
  bool allow_missing = false;
};

struct loaded_weights {
  /// Tensors of the layout that the file lacks, and tensors of the file that the layout lacks.
  std::vector<std::string> missing;
  std::vector<std::string> unused;
};

struct export_options {
  tensor_renamer name_in_file{};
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
  loaded_weights loaded = detail::load_weights_into(engine_of(optimizer), path, options);
  engine_of(optimizer).files.after_loading(loaded.missing);
  return loaded;
}

/// Collective. Writes the full-precision weights, rounded to `Element`, as one ordinary safetensors
/// file. That replaces any file of its name in one step, once it is whole.
template <element_type Element = float, zero_optimizer Optimizer>
void export_weights(Optimizer& optimizer, const std::filesystem::path& file,
                    const export_options& options = {}) {
  engine_of(optimizer).files.before_saving(detail::format_of<Element>);
  detail::export_from(engine_of(optimizer), file, detail::format_of<Element>, options);
}

}  // namespace shardstep

#if !defined(SHARDSTEP_DETAIL_COMPILED_IO)
#include <shardstep/io/detail/export_weights.ipp>
#include <shardstep/io/detail/load_weights.ipp>
#endif
