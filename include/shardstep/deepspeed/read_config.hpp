#pragma once

// Reads a ds_config.json. This header builds no optimizer, so it needs no kernels.

#include <cstdint>
#include <string>
#include <string_view>

#include <shardstep/deepspeed/config.hpp>
#include <shardstep/deepspeed/grouped_config.hpp>

namespace shardstep {
namespace deepspeed {

/// Reads the DeepSpeed config at `path`. `trainer` gives the number of ranks and the value of each
/// "auto". Throws `io_error` if the file cannot be read, and `usage_error`, with the file, line and
/// key, if it is malformed or asks for training that this library cannot give.
[[nodiscard]] config read_config(const std::string& path, const trainer_values& trainer = {});

/// The same, but it also accepts the optimizer types SGD, Lamb and Muon.
[[nodiscard]] grouped_config read_grouped_config(const std::string& path,
                                                 const trainer_values& trainer = {});

}  // namespace deepspeed

namespace detail::configs {

/// For `one_rule`, only the optimizers that a `config` can hold are accepted.
/// For `memory`, only what memory depends on is read: the rules' types, the precision, the stage,
/// the accumulation and the options that size something. No other key is refused, so the result is
/// fit for `plan_memory` and not for training.
enum class purpose : std::uint8_t { one_rule, groups, memory };

/// The three parts of `read_config`. `file` only names the `bytes` in messages.
std::string read_bytes(const std::string& path);
deepspeed::grouped_config parse(purpose wanted, std::string_view bytes, const std::string& file,
                                const deepspeed::trainer_values& trainer);
deepspeed::config with_one_rule(deepspeed::grouped_config settings);

}  // namespace detail::configs
}  // namespace shardstep

#if !defined(SHARDSTEP_DETAIL_COMPILED_CONFIGS)
#include <shardstep/deepspeed/detail/read_config.ipp>
#endif
