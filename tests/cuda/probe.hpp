#pragma once

#include <functional>
#include <stdexcept>

#include "cuda/on_stand_in.hpp"
#include "cuda/trainer.hpp"
#include "support/catch.hpp"

namespace test::gpu {

/// Runs `probe` on each rank after one iteration, and checks the bits of the whole run.
inline void check_with(const job& run, const std::function<bool(trainer&)>& probe,
                       const stand_in::settings& chosen = {}) {
  CAPTURE(name_of(run));
  const auto script = [&](trainer& self) {
    self.iterate();
    require(cudaStreamSynchronize(self.queue()));
    if (!probe(self)) {
      throw std::runtime_error("the probe failed");
    }
    return self.finish();
  };
  on_stand_in(chosen, [&] { CHECK(difference_in_training(run, train(run), script) == none); });
}

}  // namespace test::gpu
