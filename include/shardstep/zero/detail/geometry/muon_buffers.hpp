#pragma once

// The matrices that Muon orthogonalises, and the memory in which a rank does so. This is arithmetic
// only.

#include <algorithm>
#include <cstddef>
#include <vector>

#include <shardstep/core/matrix_form.hpp>
#include <shardstep/muon/detail/workspace.hpp>
#include <shardstep/zero/detail/geometry/option_checks.hpp>
#include <shardstep/zero/layout.hpp>

namespace shardstep::detail {

struct muon_tensor {
  tensor_id tensor;
  matrix_batch batch;
};

/// The tensors that Muon updates. Throws if one is no matrix.
inline std::vector<muon_tensor> muon_tensors(const layout& model, const job_shape& job) {
  std::vector<muon_tensor> found;
  for (const tensor_id tensor : model.tensors()) {
    const tensor_spec& spec = model.tensor(tensor);
    if (groups_of(job)[group_of(job, spec)].orthogonalizes && !spec.frozen) {
      const matrix_batch batch =
          matrices_of(concat("tensor '", spec.name, "'"), spec.shape, spec.matrix);
      if (spec.size() > 0) {
        found.push_back({tensor, batch});
      }
    }
  }
  return found;
}

/// The parts of one buffer in the device's memory, in bytes.
struct muon_buffers {
  muon_buffers(const layout& model, const job_shape& job) {
    std::size_t largest = 0;
    std::size_t workspace_bytes = 0;
    for (const auto& [tensor, batch] : muon_tensors(model, job)) {
      largest = std::max(largest, batch.matrix_size());
      workspace_bytes = std::max(workspace_bytes, orthogonalizer_bytes(batch.rows, batch.columns));
    }
    const auto ranks = static_cast<std::size_t>(job.ranks);
    const std::size_t share = std::max((std::size_t{1} << 20U) / ranks, std::size_t{1} << 12U);
    slot = round_up(std::min(largest, share), block_size);

    const auto take = [&](std::size_t size) {
      const std::size_t first = bytes;
      bytes += round_up(size, block_size);
      return index_range{first, first + size};
    };
    const auto slots = [&](std::size_t count) { return take(count * slot * sizeof(float)); };
    matrix = take(largest * sizeof(float));
    workspace = take(workspace_bytes);
    sent = slots(ranks > 1 ? ranks : 0);
    received = slots(ranks > 1 ? ranks : 0);
    staged_gradient = slots(job.options.offload.gradients == tier::disk ? 1 : 0);
    staged_momentum = slots(is_offloaded(job.options.offload.states, job.on_gpu) ? 1 : 0);
  }

  /// The most elements that go to one rank in one message.
  std::size_t slot = 0;
  index_range matrix;
  index_range workspace;
  /// A slot for each rank.
  index_range sent;
  index_range received;
  /// A slot each, for arrays that are offloaded.
  index_range staged_gradient;
  index_range staged_momentum;
  std::size_t bytes = 0;
};

}  // namespace shardstep::detail
