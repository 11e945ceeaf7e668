#pragma once

#include <cstddef>
#include <span>
#include <utility>

#include <shardstep/core/array_width.hpp>
#include <shardstep/core/element.hpp>
#include <shardstep/zero/shard_array.hpp>

namespace shardstep::detail {

/// A `shard_array` of `T`, whose members it repeats in that type.
template <element_type T>
class shard_buffer : public shard_array {
 public:
  template <class Device>
  shard_buffer(team members, segment kind, holding held, const side_queue<Device>& queue,
               tier where, const offload_options& offload)
      : shard_array(std::move(members), kind, held, {sizeof(T)}, queue, where, offload) {}

  [[nodiscard]] std::span<T> held(std::size_t bucket) { return bytes_as<T>(held_bytes(bucket)); }
  [[nodiscard]] std::span<T> of(unit_id unit) { return bytes_as<T>(bytes_of(unit)); }
  [[nodiscard]] std::span<T> slice(std::size_t bucket) { return bytes_as<T>(slice_bytes(bucket)); }
  [[nodiscard]] std::span<T> at(piece wanted) { return bytes_as<T>(bytes_at(wanted)); }

  template <class Queue>
  void load(const Queue& queue, index_range position, std::span<T> to) const {
    load_bytes(queue, position, as_writable_bytes(to));
  }
  template <class Queue>
  void store(const Queue& queue, index_range position, std::span<const T> from) const {
    store_bytes(queue, position, as_bytes(from));
  }
  template <class Queue>
  void gather(const Queue& queue, cargo kind, std::size_t bucket, std::span<T> whole) {
    gather_bytes(queue, kind, bucket, as_writable_bytes(whole));
  }

  template <class Queue>
  void write(const Queue& queue, piece target, std::span<const float> values) {
    write_as<T>(queue, target, values);
  }
  template <class Queue>
  void download(const Queue& queue, piece source, std::span<float> values) {
    download_as<T>(queue, source, values);
  }
};

}  // namespace shardstep::detail
