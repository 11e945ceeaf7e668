#pragma once

// Storages that no built-in precision puts together.

#include <shardstep/storage/precision.hpp>

namespace test {

using fp16_alone = shardstep::precision::policy<shardstep::fp16, shardstep::fp16, shardstep::bf16>;
using master_with_blocks = shardstep::precision::policy<shardstep::master_weights<shardstep::fp16>,
                                                        float, shardstep::moment_block>;

}  // namespace test
