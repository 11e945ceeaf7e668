#pragma once

// Checkpoints and safetensors files. Link shardstep::io, which brings nlohmann/json and xxHash.

#include <shardstep/io/checkpoints.hpp>
#include <shardstep/io/weights.hpp>
#include <shardstep/shardstep.hpp>
