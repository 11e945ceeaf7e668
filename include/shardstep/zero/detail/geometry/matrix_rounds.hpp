#pragma once

// Which rank orthogonalises which of Muon's matrices, and who holds their parts. This is arithmetic
// only, and the same on every rank.

#include <algorithm>
#include <cstddef>
#include <span>
#include <tuple>
#include <vector>

#include <shardstep/zero/detail/geometry/muon_buffers.hpp>
#include <shardstep/zero/detail/geometry/placement.hpp>
#include <shardstep/zero/detail/geometry/topology.hpp>

namespace shardstep::detail {

/// One matrix of a tensor. Its range is empty for a rank that has none in a round.
struct matrix_task {
  piece elements{};
  matrix_batch shape{};
};

/// Every matrix, the costliest first. Those that follow each other thus cost about the same.
inline std::vector<matrix_task> matrices_by_cost(const layout& model, const job_shape& job) {
  std::vector<matrix_task> all;
  for (const auto& [tensor, batch] : muon_tensors(model, job)) {
    for (std::size_t i = 0; i < batch.count; ++i) {
      all.push_back({{tensor, {i * batch.matrix_size(), (i + 1) * batch.matrix_size()}}, batch});
    }
  }
  // Equal costs go in the layout's order, so that every rank comes to the same list.
  std::ranges::sort(all, {}, [](const matrix_task& task) {
    return std::tuple{-orthogonalizer_cost(task.shape.rows, task.shape.columns),
                      task.elements.tensor, task.elements.range.begin};
  });
  return all;
}

/// Up to one matrix for each rank of the job, which is that matrix's worker.
class matrix_round {
 public:
  /// A matrix goes to the rank that owns its middle, if that is free, so that less has to move.
  matrix_round(const placement& places, const topology& ranks, std::span<const matrix_task> tasks)
      : places_(places), ranks_(ranks), tasks_(ranks.ranks) {
    std::vector<matrix_task> displaced;
    for (const matrix_task& task : tasks) {
      const index_range range = task.elements.range;
      matrix_task& place = tasks_[owner_of(task, range.begin + (range.size() / 2))];
      (place.elements.range.empty() ? place : displaced.emplace_back()) = task;
    }
    for (std::size_t rank = 0; !displaced.empty(); ++rank) {
      if (tasks_[rank].elements.range.empty()) {
        tasks_[rank] = displaced.back();
        displaced.pop_back();
      }
    }
  }

  [[nodiscard]] const matrix_task& of(std::size_t worker) const { return tasks_[worker]; }

  /// The part of a worker's matrix that a rank updates. At stage 0 that is all of it.
  [[nodiscard]] piece part(std::size_t worker, std::size_t holder) const {
    piece matrix = tasks_[worker].elements;
    if (places_.stage.shards_states() && !matrix.range.empty()) {
      matrix.range =
          matrix.range.clipped_to(places_.piece_of(matrix.tensor, holder % ranks_.shards).range);
    }
    return matrix;
  }

  /// Whether a worker needs another rank's part. It takes each from within its own replica.
  [[nodiscard]] bool needs(std::size_t worker, std::size_t holder) const {
    return places_.stage.shards_states() && holder != worker &&
           holder / ranks_.shards == worker / ranks_.shards;
  }

  /// The most elements that one rank sends another: on the way to the workers, or back to every
  /// rank that updates them.
  [[nodiscard]] std::size_t longest_message(bool to_workers) const {
    const bool has_copies = ranks_.replicas() > 1 || !places_.stage.shards_states();
    const bool all_move = !to_workers && has_copies && ranks_.ranks > 1;
    std::size_t longest = 0;
    for (std::size_t worker = 0; worker < tasks_.size(); ++worker) {
      const matrix_task& task = tasks_[worker];
      if (task.elements.range.empty()) {
        continue;
      }
      const std::size_t first_of_replica = worker - (worker % ranks_.shards);
      const std::size_t last = owner_of(task, task.elements.range.end - 1);
      for (std::size_t owner = owner_of(task, task.elements.range.begin); owner <= last; ++owner) {
        if (all_move || needs(worker, first_of_replica + owner)) {
          longest = std::max(longest, part(worker, owner).range.size());
        }
      }
    }
    return longest;
  }

 private:
  /// The rank of the first replica whose slice has an element of the task's tensor.
  [[nodiscard]] std::size_t owner_of(const matrix_task& task, std::size_t element) const {
    const tensor_id tensor = task.elements.tensor;
    return (places_.offset_in_bucket(tensor) + element) /
           places_.slice(segment::trained, places_.bucket_of(tensor)).size();
  }

  const placement& places_;
  const topology& ranks_;
  std::vector<matrix_task> tasks_;
};

}  // namespace shardstep::detail
