#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include <shardstep/storage/parameter_bytes.hpp>
#include <shardstep/zero/shard_buffer.hpp>

namespace shardstep::detail {

/// The arrays that hold a rank's weights, and the way between them and full-precision values.
template <element_type Element>
class weight_arrays {
 public:
  template <class Device>
  weight_arrays(const team& members, const side_queue<Device>& queue, parameter_bytes bytes,
                const offload_options& offload)
      : trained(members, segment::trained, holding_of_weights(members.split().stage()), queue,
                offload.weights, offload),
        frozen(members, segment::frozen, holding_of_weights(members.split().stage()), queue,
               offload.weights, offload),
        team_(members),
        bytes_(bytes) {
    const holding with_states = holding_of_states(members.split().stage());
    if (bytes.master > 0) {
      extra.emplace(members, segment::trained, with_states, array_width{bytes.master}, queue,
                    offload.states, offload);
    }
    if (needs_host_copy(bytes, side_queue<Device>::has_host_tier, offload)) {
      host_copy.emplace(members, segment::trained, with_states, queue, offload.states, offload);
    }
  }

  /// The working weights that a step reads or writes.
  [[nodiscard]] shard_buffer<Element>& updated() { return host_copy ? *host_copy : trained; }

  /// Whoever holds an element in this array can tell its full-precision value.
  [[nodiscard]] shard_array& deciding(tensor_id tensor) {
    if (team_.model().tensor(tensor).frozen) {
      return frozen;
    }
    return extra ? *extra : updated();
  }

  template <class Visit>
  void for_each(Visit visit) {
    visit(trained);
    visit(frozen);
    if (extra) {
      visit(*extra);
    }
    if (host_copy) {
      visit(*host_copy);
    }
  }

  [[nodiscard]] memory_plan memory() const {
    return trained.memory(&memory_use::weights) + frozen.memory(&memory_use::weights) +
           (extra ? extra->memory(&memory_use::states) : memory_plan{}) +
           (host_copy ? host_copy->memory(&memory_use::states) : memory_plan{});
  }

  /// Stores whatever is held of `target`, whose values are all given, rounding to nearest.
  template <class Queue>
  void write(const Queue& queue, piece target, std::span<const float> values) {
    if (team_.model().tensor(target.tensor).frozen) {
      frozen.write(queue, target, values);
    } else if (is_split()) {
      in_split_parts(target, values, [&](piece part, auto weights, std::span<const float> some) {
        weights.write(some);
        trained.put(queue, part, as_bytes(weights.working));
        deciding(part.tensor).put(queue, part, as_bytes(weights.remainder));
        if (host_copy) {
          host_copy->put(queue, part, as_bytes(weights.working));
        }
      });
    } else {
      trained.write(queue, target, values);
      if (extra) {
        extra->write_as<float>(queue, target, values);
      }
      if (host_copy) {
        host_copy->write(queue, target, values);
      }
    }
  }

  /// Fetches `source`, which the `deciding` array must hold.
  template <class Queue>
  void download(const Queue& queue, piece source, std::span<float> values) {
    if (team_.model().tensor(source.tensor).frozen) {
      frozen.download(queue, source, values);
    } else if (is_split()) {
      in_split_parts(source, values, [&](piece part, auto weights, std::span<float> some) {
        updated().get(queue, part, as_writable_bytes(weights.working));
        deciding(part.tensor).get(queue, part, as_writable_bytes(weights.remainder));
        weights.read(some);
      });
    } else if (extra) {
      extra->download_as<float>(queue, source, values);
    } else {
      updated().download(queue, source, values);
    }
  }

  shard_buffer<Element> trained;
  shard_buffer<Element> frozen;
  /// These two are sharded and offloaded as the states are: the master weights or the remainders,
  /// and see `needs_host_copy`.
  std::optional<shard_array> extra;
  std::optional<shard_buffer<Element>> host_copy;

 private:
  [[nodiscard]] bool is_split() const { return extra && !has_master(bytes_); }

  /// Calls `visit(part, split_weights on the host, values)` for bounded parts of what is held.
  template <class Values, class Visit>
  void in_split_parts(piece whole, Values values, Visit visit) const {
    const auto with = [&]<class Remainder>(std::vector<Remainder> remainders) {
      std::vector<bf16> halves;
      for_each_chunk(whole.range.clipped_to(trained.held_range(whole.tensor)), values_per_copy,
                     [&](index_range part) {
                       halves.resize(part.size());
                       remainders.resize(part.size());
                       visit(piece{whole.tensor, part},
                             split_weights{std::span{halves}, std::span{remainders}},
                             values.subspan(part.begin - whole.range.begin, part.size()));
                     });
    };
    if constexpr (std::same_as<Element, bf16>) {
      bytes_.master == 1 ? with(std::vector<std::int8_t>{}) : with(std::vector<std::int16_t>{});
    }
  }

  team team_;
  parameter_bytes bytes_;
};

}  // namespace shardstep::detail
