#pragma once

// Reads a ds_config.json. This header builds no optimizer, so it needs no kernels.

#include <cstdint>
#include <string>
#include <string_view>

#include <shardstep/deepspeed/config.hpp>

namespace shardstep {
namespace deepspeed {

/// Reads the DeepSpeed config at `path`. `trainer` gives the number of ranks and the value of each
/// "auto". Throws `io_error` if the file cannot be read, and `usage_error`, with the file, line and
/// key, if it is malformed or asks for training that this library cannot give.
[[nodiscard]] config read_config(const std::string& path, const trainer_values& trainer = {});

}  // namespace deepspeed

namespace detail::configs {

/// For `memory`, only what memory depends on is read: the rule's type, the precision, the stage,
/// the accumulation and the options that size something. No other key is refused, so the result is
/// fit for `plan_memory` and not for training.
enum class purpose : std::uint8_t { training, memory };

/// The two halves of `read_config`. `file` only names the `bytes` in messages.
std::string read_bytes(const std::string& path);
deepspeed::config parse(purpose wanted, std::string_view bytes, const std::string& file,
                        const deepspeed::trainer_values& trainer);

}  // namespace detail::configs
}  // namespace shardstep

#if !defined(SHARDSTEP_DETAIL_COMPILED_CONFIGS)
#include <shardstep/deepspeed/detail/read_config.ipp>
#endif
