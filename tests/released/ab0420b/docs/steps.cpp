// The snippets of docs/steps.md and docs/precisions.md.

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <shardstep/steps.hpp>

namespace ss = shardstep;

namespace docs {

using floats = std::span<float>;
using halves = std::span<ss::bf16>;

void one_tensor(const ss::cpu<>& device, const ss::adamw& rule, std::int64_t t, double scale) {
  std::vector<float> w;
  std::vector<float> w32;
  std::vector<float> g;
  std::vector<float> m;
  std::vector<float> v;
  std::vector<ss::bf16> w16;
  std::vector<ss::bf16> g16;

  // fp32. The states come last.
  ss::step(device, rule, {.step = t}, std::span{w}, std::span{g}, std::span{m}, std::span{v});

  // Mixed precision in one pass: scale, update the master, write the 16-bit weight.
  ss::step(device, rule, {.step = t, .grad_scale = scale},
           ss::master_weights{std::span{w16}, std::span{w32}}, std::span{g16}, std::span{m},
           std::span{v});
}

void lists(const ss::cpu<>& device, const ss::adamw& rule, std::int64_t t, halves w16, floats w32,
           halves g16, floats m, floats v, halves b16, floats b32, halves gb16, floats mb,
           floats vb, std::size_t worker, std::size_t workers) {
  ss::tensor_list<ss::adamw, ss::precision::mixed_bf16> tensors;
  tensors.add(ss::master_weights{w16, w32}, g16, m, v);
  tensors.add({.lr_factor = 2, .decay_factor = 0}, ss::master_weights{b16, b32}, gb16, mb, vb);

  if (const double norm = ss::grad_norm(device, tensors); std::isfinite(norm)) {
    ss::step(device, rule, {.step = t, .grad_scale = ss::clip_factor(norm, 1.0)}, tensors);
  }

  const ss::part mine{.index = worker, .count = workers};
  ss::step(device, rule, {.step = t}, tensors, mine);  // on the calling thread
}

void lean(const ss::cpu<>& device, const ss::adamw& rule, std::int64_t t, std::uint64_t id,
          halves w16, halves g16, floats m, floats v, halves m16, halves v16, floats initial) {
  const ss::step_context context{.step = t, .seed = 1, .tensor_id = id};

  // split
  ss::buffer<std::int16_t> remainder(device, w16.size());
  const ss::split_weights exact{w16, remainder.span()};
  exact.write(initial);  // from floats; zero remainders mean just the bf16 weights
  ss::step(device, rule, context, exact, g16, m, v);

  // pure-bf16
  ss::step(device, rule, context, w16, g16, m16, v16);

  // compact
  ss::buffer<std::int8_t> correction(device, w16.size());
  ss::buffer<ss::moment_block> moments(device, ss::moment_block::count_for(w16.size()));
  ss::step(device, rule, context, ss::split_weights{w16, correction.span()}, g16, moments.span());
}

}  // namespace docs
