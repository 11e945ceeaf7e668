#pragma once

// Muon across ranks. It runs before the element-wise update, in rounds of one matrix for each rank:
//
//   1. Each rank advances its slices of the momentum, and sends their direction to the workers.
//   2. Each worker orthogonalises its matrix.
//   3. The results go back, and take the place of the gradients.
//
// To the update that follows, Muon is plain SGD. So that needs to know nothing of matrices, and
// works from files and beside a GPU as it does for any rule.

#include <algorithm>
#include <cstddef>
#include <exception>
#include <memory>
#include <span>
#include <vector>

#include <shardstep/zero/detail/geometry/matrix_rounds.hpp>
#include <shardstep/zero/detail/store/state_store.hpp>
#include <shardstep/zero/detail/update/updater.hpp>

namespace shardstep::detail {

class sharded_muon {
 public:
  sharded_muon(const array_table& table, const engine_setup& setup, const rule_set& rules,
               const shard_array& gradients, const state_store& states)
      : places_(table.places),
        ranks_(*setup.topology),
        queue_(states.queue),
        gradients_(gradients),
        states_(states),
        tasks_(matrices_by_cost(places_.model, table.job)),
        buffers_(places_.model, table.job),
        memory_(queue_->allocate(tier::device, table.bytes(array_role::muon_buffers))) {
    for (std::size_t group = 0; group < rules.size(); ++group) {
      groups_.push_back(rules[group].bind_matrices(site_on_device(setup, queue_)));
    }
  }

  /// Collective. Returns once the device has done all of it. If this rank's matrix library fails,
  /// it keeps pace with the others, so that none is left waiting, and returns the failure.
  [[nodiscard]] std::exception_ptr replace_gradients(const step_inputs& inputs) const {
    std::exception_ptr failure;
    std::vector<matrix_task> tasks = tasks_;
    std::erase_if(tasks, [&](const matrix_task& task) {
      return !inputs.turns.empty() && inputs.turns[index_of(task.elements.tensor)].is_idle;
    });
    for_each_chunk({0, tasks.size()}, ranks_.ranks, [&](index_range some) {
      const matrix_round round(places_, ranks_, std::span{tasks}.subspan(some.begin, some.size()));
      collect(round, inputs.context);
      try {
        orthogonalize(round.of(ranks_.rank));
      } catch (...) {
        failure = failure ? failure : std::current_exception();
      }
      hand_back(round);
    });
    await_device();
    return failure;
  }

 private:
  void orthogonalize(const matrix_task& mine) const {
    if (!mine.elements.range.empty()) {
      const tensor_spec& spec = places_.model.tensor(mine.elements.tensor);
      groups_[spec.group]->orthogonalize(floats(buffers_.matrix).data(), mine.shape, spec.matrix,
                                         bytes(buffers_.workspace));
    }
  }

  /// Parts move a slot at a time. This is the one that starts so many elements in.
  [[nodiscard]] piece window(piece part, std::size_t skipped) const {
    const std::size_t first = std::min(part.range.begin + skipped, part.range.end);
    return {part.tensor, {first, std::min(first + buffers_.slot, part.range.end)}};
  }

  /// Where a piece of this rank's matrix lies in its buffer.
  [[nodiscard]] std::span<float> in_matrix(const matrix_round& round, piece part) const {
    return floats(buffers_.matrix)
        .subspan(part.range.begin - round.of(ranks_.rank).elements.range.begin, part.range.size());
  }

  [[nodiscard]] std::span<float> slot_for(std::size_t rank, piece part) const {
    return floats(buffers_.sent).subspan(rank * buffers_.slot, part.range.size());
  }

  /// Calls `send(rank, skipped)` for each rank, then exchanges the slots, and calls
  /// `receive(rank, skipped, values)` for each other rank; and so on for `length` elements, of
  /// which only the first `moved` have to leave any rank.
  template <class Send, class Receive>
  void in_windows(std::size_t length, std::size_t moved, Send send, Receive receive) const {
    for (std::size_t skipped = 0; skipped < std::max(length, moved); skipped += buffers_.slot) {
      for (std::size_t rank = 0; rank < ranks_.ranks; ++rank) {
        send(rank, skipped);
      }
      if (skipped < moved) {
        const std::size_t width = round_up(std::min(buffers_.slot, moved - skipped), block_size);
        exchange_slots(width * sizeof(float));
        for (std::size_t rank = 0; rank < ranks_.ranks; ++rank) {
          if (rank != ranks_.rank) {
            receive(rank, skipped, floats(buffers_.received).subspan(rank * width, width));
          }
        }
      }
    }
  }

  void collect(const matrix_round& round, const step_context& context) const {
    const std::size_t self = ranks_.rank;
    std::size_t longest = 0;
    for (std::size_t worker = 0; worker < ranks_.ranks; ++worker) {
      longest = std::max(longest, round.part(worker, self).range.size());
    }
    in_windows(
        longest, round.longest_message(/*to_workers=*/true),
        [&](std::size_t worker, std::size_t skipped) {
          if (const piece part = window(round.part(worker, self), skipped); !part.range.empty()) {
            write_direction(part, context,
                            worker == self ? in_matrix(round, part) : slot_for(worker, part));
          }
        },
        [&](std::size_t holder, std::size_t skipped, std::span<float> values) {
          const piece part = window(round.part(self, holder), skipped);
          if (round.needs(self, holder) && !part.range.empty()) {
            convert(values.first(part.range.size()), in_matrix(round, part));
          }
        });
  }

  void hand_back(const matrix_round& round) const {
    const std::size_t self = ranks_.rank;
    in_windows(
        round.part(self, self).range.size(), round.longest_message(/*to_workers=*/false),
        [&](std::size_t holder, std::size_t skipped) {
          if (const piece part = window(round.part(self, holder), skipped); !part.range.empty()) {
            holder == self ? replace_gradient(part, in_matrix(round, part))
                           : convert(in_matrix(round, part), slot_for(holder, part));
          }
        },
        [&](std::size_t worker, std::size_t skipped, std::span<float> values) {
          if (const piece part = window(round.part(worker, self), skipped); !part.range.empty()) {
            replace_gradient(part, values.first(part.range.size()));
          }
        });
  }

  void exchange_slots(std::size_t size) const {
    queue_->wait(stream::transfer);
    queue_.transfer(traffic_kind::gradients, (ranks_.ranks - 1) * size, [=, this] {
      queue_->run({collective::all_to_all, ranks_.everyone(), bytes(buffers_.sent).data(),
                   bytes(buffers_.received).data(), size, buffers_.slot * sizeof(float)});
    });
    queue_.await();
  }

  void write_direction(piece part, step_context context, std::span<float> to) const {
    const tensor_spec& spec = places_.model.tensor(part.tensor);
    const shard_array& momenta = states_.array_of(part.tensor, 0);
    const std::span<std::byte> gradient = on_device(gradients_, part, buffers_.staged_gradient);
    const std::span<std::byte> momentum = on_device(momenta, part, buffers_.staged_momentum);
    fetch(gradients_, part, gradient);
    fetch(momenta, part, momentum);
    context.tensor_id = spec.rounding_id();
    context.first_index = part.range.begin;
    groups_[spec.group]->write_direction(context, gradient.data(), momentum.data(), to);
    put_back(momenta, part, momentum);
  }

  void replace_gradient(piece part, std::span<float> values) const {
    const std::span<std::byte> gradient = on_device(gradients_, part, buffers_.staged_gradient);
    convert(values, {gradients_.type(), gradient});
    put_back(gradients_, part, gradient);
  }

  // A piece of an offloaded array is staged in the device's memory. Any other is used where it is.

  [[nodiscard]] std::span<std::byte> on_device(const shard_array& array, piece part,
                                               index_range staging) const {
    return array.offloaded() ? bytes(staging).first(array.width().bytes_for(part.range.size()))
                             : array.bytes_at(part);
  }
  void fetch(const shard_array& array, piece part, std::span<std::byte> staged) const {
    if (array.offloaded()) {
      await_device();
      array.get(part, staged);
    }
  }
  void put_back(const shard_array& array, piece part, std::span<const std::byte> staged) const {
    if (array.offloaded()) {
      await_device();
      array.put(part, staged);
    }
  }

  void await_device() const {
    queue_->wait(stream::transfer);
    queue_.synchronize();
  }

  /// The mean of one array is that array, in the other's format.
  void convert(std::span<float> from, any_span to) const {
    queue_->average(stream::compute, {format::fp32, as_writable_bytes(from)}, to, {});
  }
  void convert(std::span<float> from, std::span<float> to) const {
    convert(from, {format::fp32, as_writable_bytes(to)});
  }

  [[nodiscard]] std::span<std::byte> bytes(index_range part) const {
    return memory_.span().subspan(part.begin, part.size());
  }
  [[nodiscard]] std::span<float> floats(index_range part) const {
    return bytes_as<float>(bytes(part));
  }

  const placement& places_;
  const topology& ranks_;
  const checked_queue& queue_;
  const shard_array& gradients_;
  const state_store& states_;
  std::vector<matrix_task> tasks_;
  /// Null for a group of another rule.
  std::vector<std::unique_ptr<matrix_ops>> groups_;
  muon_buffers buffers_;
  allocation<std::byte> memory_;
};

}  // namespace shardstep::detail
