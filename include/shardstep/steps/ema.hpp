#pragma once

// One update of an exponential moving average of the weights, which every kernel shares.

#include <cstddef>

#include <shardstep/core/attributes.hpp>
#include <shardstep/storage/split_weights.hpp>
#include <shardstep/storage/weights.hpp>

namespace shardstep::detail {

/// e = e + rate (w - e), as torch.optim.swa_utils has it. A rate of 1 copies the weights exactly.
template <weight_storage Weights>
struct ema_update {
  weight_access<Weights> weights;
  float* ema;
  float rate;

  template <class Lane>
  SHARDSTEP_INLINE void operator()(std::size_t i) const {
    const Lane w = weights.template load<Lane>(i);
    const Lane e = Lane::load(ema + i);
    (rate == 1.0F ? w : e + rate * (w - e)).store(ema + i);
  }
};

}  // namespace shardstep::detail
