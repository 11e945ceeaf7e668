// Runs two rules in every precision, the norm and the conversions, and prints the ISA and a hash of
// the results. The argument, if any, forces an ISA. A refusal is printed, with exit status 3.

#include <bit>
#include <cstddef>
#include <cstdint>
#include <iostream>
#include <span>
#include <type_traits>
#include <vector>

#include <shardstep/steps.hpp>

namespace ss = shardstep;

namespace {

constexpr std::size_t size = (2 * ss::block_size) + 37;  // Whole blocks, vectors and a tail.

void mix(std::uint64_t& hash, double value) {
  hash = std::rotl(hash ^ std::bit_cast<std::uint64_t>(value), 23) * 0x100'0000'01b3U;
}

template <class T, class Rule>
void train(const ss::cpu<>& device, const Rule& rule, std::uint64_t& hash) {
  std::vector<float> master(size);
  for (std::size_t i = 0; i < size; ++i) {
    master[i] = (static_cast<float>(i % 97) - 48.0F) / 37.0F;
  }
  std::vector<T> w(size);
  std::vector<T> g(size);
  std::vector<float> states(2 * size);
  const auto m = std::span{states}.first(size);
  const auto v = std::span{states}.last(size);
  ss::convert(device, std::span{master}, std::span{g});

  const auto step = [&](auto weights) {
    if constexpr (Rule::state_count == 2) {
      ss::step(device, rule, {.step = 1}, weights, std::span{g}, m, v);
    } else {
      ss::step(device, rule, {.step = 1}, weights, std::span{g}, m);
    }
  };
  if constexpr (std::is_same_v<T, float>) {
    step(std::span{master});
  } else {
    step(ss::master_weights{std::span{w}, std::span{master}});
  }

  mix(hash, ss::grad_norm(device, std::span{g}));
  for (std::size_t i = 0; i < size; ++i) {
    mix(hash, master[i]);
    mix(hash, static_cast<float>(w[i]));
  }
}

/// Split, pure bf16 and compact in turn, on the same working weights.
template <class Rule>
void train_lean(const ss::cpu<>& device, const Rule& rule, std::uint64_t& hash) {
  std::vector<ss::bf16> halves(4 * size);
  for (std::size_t i = 0; i < 2 * size; ++i) {
    halves[i] = ss::bf16((static_cast<float>(i % 89) - 44.0F) / 37.0F);
  }
  const auto part = [&](std::size_t k) { return std::span{halves}.subspan(k * size, size); };
  std::vector<float> states(2 * size);
  std::vector<std::int16_t> remainder(size);
  std::vector<std::int8_t> correction(size);
  std::vector<ss::moment_block> blocks(ss::moment_block::count_for(size));
  const ss::split_weights split{part(0), std::span{remainder}};
  const ss::split_weights compact{part(0), std::span{correction}};

  const auto step = [&](auto weights, auto... state) {
    ss::step(device, rule, {.step = 1}, weights, part(1), state...);
  };
  if constexpr (Rule::state_count == 2) {
    step(split, std::span{states}.first(size), std::span{states}.last(size));
    step(part(0), part(2), part(3));
    step(compact, std::span{blocks});
  } else {
    step(split, std::span{states}.first(size));
    step(part(0), part(2));
    step(compact, part(2));
  }
  for (std::size_t i = 0; i < size; ++i) {
    mix(hash, static_cast<float>(halves[i]));
    mix(hash, remainder[i] + correction[i]);
    mix(hash, blocks[i / ss::moment_block::size].momentum(i % ss::moment_block::size));
  }
}

template <class... Rules>
std::uint64_t train_all(const ss::cpu<>& device) {
  std::uint64_t hash = 0;
  (train<float>(device, Rules{}, hash), ...);
  (train<ss::bf16>(device, Rules{}, hash), ...);
  (train<ss::fp16>(device, Rules{}, hash), ...);
  (train_lean(device, Rules{}, hash), ...);
  return hash;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const ss::cpu<> device{.force_isa = ss::parse_isa(argc > 1 ? argv[1] : "auto")};
    const std::uint64_t hash = train_all<ss::adamw, ss::lion>(device);
    std::cout << name_of(device.active_isa()) << ' ' << std::hex << hash << '\n';
    return 0;
  } catch (const ss::resource_error& refusal) {
    std::cout << refusal.what() << '\n';
    return 3;
  }
}
