#pragma once

// The exchange for a store.

#include <cstddef>
#include <memory>

#include <shardstep/zero/detail/exchange/in_place_exchange.hpp>
#include <shardstep/zero/detail/exchange/native_exchange.hpp>
#include <shardstep/zero/detail/exchange/ordered_exchange.hpp>

namespace shardstep::detail {

/// Only a store that reduces needs `receive_bytes`.
inline std::unique_ptr<exchange> make_exchange(const array_table& table, const engine_setup& setup,
                                               const checked_queue& queue,
                                               std::size_t receive_bytes = 0) {
  if (table.in_place) {
    return std::make_unique<in_place_exchange>(table, setup, queue);
  }
  if (setup.topology->is_native) {
    return std::make_unique<native_exchange>(table.places, setup, queue, receive_bytes);
  }
  return std::make_unique<ordered_exchange>(table.places, setup, queue, receive_bytes);
}

}  // namespace shardstep::detail
