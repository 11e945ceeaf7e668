#pragma once

// The arrays that hold a rank's weights, and the way between them and full-precision values.

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include <shardstep/storage/detail/weight_range.hpp>
#include <shardstep/zero/detail/store/shard_array.hpp>

namespace shardstep::detail {

class weight_arrays {
 public:
  weight_arrays(const array_table& table, const engine_setup& setup, const checked_queue& queue)
      : trained(table, array_role::weights, setup.formats.working, queue, setup),
        frozen(table, array_role::frozen_weights, setup.formats.working, queue, setup),
        frozen_fp32(table, array_role::frozen_fp32_weights, format::fp32, queue, setup),
        places_(table.places) {
    if (table.find(array_role::master) != nullptr) {
      master.emplace(table, array_role::master, setup.formats.master, queue);
    }
    if (table.find(array_role::host_weights) != nullptr) {
      host_copy.emplace(table, array_role::host_weights, setup.formats.working, queue);
    }
  }

  [[nodiscard]] const shard_array& of(segment kind) const {
    if (kind == segment::trained) {
      return trained;
    }
    return kind == segment::frozen ? frozen : frozen_fp32;
  }
  /// The array from which the model reads a tensor.
  [[nodiscard]] const shard_array& of(tensor_id tensor) const {
    return of(places_.segment_of(tensor));
  }

  /// The working weights that a step reads or writes.
  [[nodiscard]] const shard_array& updated() const { return host_copy ? *host_copy : trained; }

  /// The most precise copy of a tensor: the master if there is one. A rank that holds an element
  /// here can tell its full-precision value.
  [[nodiscard]] const shard_array& authoritative(tensor_id tensor) const {
    if (is_provisional || places_.model.tensor(tensor).frozen) {
      return of(tensor);
    }
    return master ? *master : updated();
  }

  static bool is_remainder(const shard_array& array) {
    return array.type() == format::remainder16 || array.type() == format::remainder8;
  }

  /// Visits each copy of the trained weights.
  void for_each_copy(function_ref<void(const shard_array&)> visit) const {
    visit(trained);
    if (master) {
      visit(*master);
    }
    if (host_copy) {
      visit(*host_copy);
    }
  }

  /// The first finite value that would be infinite as a working weight of `tensor`, or null.
  [[nodiscard]] const float* first_too_large(tensor_id tensor,
                                             std::span<const float> values) const {
    return with_element(of(tensor).type(),
                        [&]<class T>(T /*element*/) { return detail::first_too_large<T>(values); });
  }

  /// Throws `usage_error` if there is such a value.
  void require_in_range(tensor_id tensor, std::span<const float> values) const {
    if (const float* large = first_too_large(tensor, values)) {
      fail_too_large(concat("tensor '", places_.model.tensor(tensor).name, "'"), *large,
                     format_name(trained.type()));
    }
  }

  /// Sets whatever this rank holds of `target` in every copy, rounding to nearest. If any of the
  /// values is out of range, it sets none.
  void write(piece target, std::span<const float> values) const {
    require_in_range(target.tensor, values);
    if (places_.model.tensor(target.tensor).frozen) {
      of(target.tensor).write(target, values);
    } else if (master && is_remainder(*master)) {
      in_split_parts(target, values, [&](piece part, auto weights, std::span<const float> some) {
        weights.write(some);
        for_each_copy([&](const shard_array& array) {
          array.put(part,
                    is_remainder(array) ? as_bytes(weights.remainder) : as_bytes(weights.working));
        });
      });
    } else {
      for_each_copy([&](const shard_array& array) { array.write(target, values); });
    }
  }

  /// Gets the full-precision values of a piece that the authoritative copy holds.
  void read(piece source, std::span<float> values) const {
    const shard_array& precise = authoritative(source.tensor);
    if (!is_remainder(precise)) {
      precise.read(source, values);
      return;
    }
    in_split_parts(source, values, [&](piece part, auto weights, std::span<float> some) {
      updated().get(part, as_writable_bytes(weights.working));
      precise.get(part, as_writable_bytes(weights.remainder));
      weights.read(some);
    });
  }

  shard_array trained;
  shard_array frozen;
  shard_array frozen_fp32;
  /// The master weights or remainders, and the host's copy of the working weights. Both are sharded
  /// and offloaded as the states are.
  std::optional<shard_array> master;
  std::optional<shard_array> host_copy;
  /// True for the caller's buffers until the first step or write. The caller may still be filling
  /// them, so any other copy may be stale.
  bool is_provisional = false;

 private:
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
    master && master->type() == format::remainder8 ? with(std::vector<std::int8_t>{})
                                                   : with(std::vector<std::int16_t>{});
  }

  const placement& places_;
};

}  // namespace shardstep::detail
