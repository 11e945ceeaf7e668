#pragma once

// All of <shardstep/io.hpp> that `shardstep_add_kernels` compiles once.

#include <shardstep/io/detail/export_weights.ipp>
#include <shardstep/io/detail/list_tensors.ipp>
#include <shardstep/io/detail/load_checkpoint.ipp>
#include <shardstep/io/detail/load_weights.ipp>
#include <shardstep/io/detail/save_checkpoint.ipp>
