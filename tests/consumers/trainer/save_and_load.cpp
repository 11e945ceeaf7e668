// Steps, saves and loads on two ranks, and succeeds if the weights are right and the library's
// bodies are where the argument says: "compiled" or "inline".

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <string_view>
#include <utility>

#include <shardstep/io.hpp>

#include "momentum.hpp"

namespace ss = shardstep;

#if defined(SHARDSTEP_DETAIL_COMPILED_ZERO) && defined(SHARDSTEP_DETAIL_COMPILED_IO)
constexpr std::string_view bodies = "compiled";
#else
constexpr std::string_view bodies = "inline";
#endif

int main(int argc, char** argv) {
  ss::layout layout;
  const ss::unit_id unit = layout.add_unit("only", {{.name = "w", .shape = {600}}});
  std::array<bool, 2> right{};
  ss::run_ranks(2, [&](ss::thread_communicator& ranks) {
    ss::sharded_optimizer<trainer::momentum, ss::precision::mixed_bf16, ss::zero<3>> optimizer(
        layout, {.lr = 0.5, .beta1 = 0.5}, ranks);
    const auto step = [&] {
      auto gradients = optimizer.gradients(unit);
      std::ranges::fill(gradients[0], ss::bf16(1.0F));
      optimizer.reduce(std::move(gradients));
      optimizer.step();
    };
    optimizer.initialize(
        [](auto, auto, std::span<float> values) { std::ranges::fill(values, 4.0F); });
    step();
    const auto saved = ss::save_checkpoint(optimizer, bodies, {.keep = 1});
    step();
    ss::load_checkpoint(optimizer, saved);
    step();

    // m is 1 and then 1.5, so w is 4 - 0.5 - 0.75.
    std::array<float, 600> w{};
    optimizer.read(ss::tensor_id{0}, 0, w);
    right.at(static_cast<std::size_t>(ranks.rank())) = std::ranges::count(w, 2.75F) == 600;
  });
  return right[0] && right[1] && argc == 2 && bodies == argv[1] ? 0 : 1;
}
