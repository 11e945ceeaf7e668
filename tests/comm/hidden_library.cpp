#include "hidden_library.hpp"

#include <shardstep/comm/detail/failures.hpp>

const std::atomic<bool>* test::buffers_abandoned_in_library() {
  return &shardstep::detail::buffers_abandoned;
}
