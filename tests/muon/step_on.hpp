#pragma once

// The body of `step_muon`, for any device.

#include <algorithm>
#include <cstdint>
#include <span>
#include <type_traits>
#include <vector>

#include <shardstep/memory/buffer.hpp>
#include <shardstep/muon/step.hpp>

#include "muon/run.hpp"

namespace test {

template <class To, class From>
std::vector<To> converted(const std::vector<From>& from) {
  std::vector<To> to(from.size());
  std::ranges::transform(from, to.begin(), [](From value) { return static_cast<To>(value); });
  return to;
}

/// `copy(to, from, bytes)` copies to or from the device, and waits.
template <class Device, class Copy>
void step_on(const Device& device, muon_run& run, Copy copy) {
  namespace ss = shardstep;
  ss::muon_scratch scratch(device, {run.shape});
  const auto upload = [&]<class T>(const std::vector<T>& values) {
    ss::buffer<T> array(device, values.size());
    copy(array.span().data(), values.data(), array.bytes());
    return array;
  };
  const auto download = [&]<class T>(const ss::buffer<T>& array) {
    std::vector<T> values(array.size());
    copy(values.data(), array.span().data(), array.bytes());
    return values;
  };
  const auto step = [&]<class Gradient, class State>(auto weights, Gradient, State) {
    const auto gradient = upload(converted<Gradient>(run.gradient));
    auto momentum = upload(converted<State>(run.momentum));
    ss::step(device, run.rule, run.context, weights, gradient.span(), momentum.span(), scratch,
             run.shape, run.form);
    run.momentum = converted<float>(download(momentum));
  };

  if (run.storage == muon_storage::fp32) {
    auto weights = upload(run.weights);
    step(weights.span(), float{}, float{});
    run.weights = download(weights);
  } else if (run.storage == muon_storage::master_fp16) {
    auto master = upload(run.weights);
    ss::buffer<ss::fp16> working(device, master.size());
    step(ss::master_weights{working.span(), master.span()}, ss::fp16{}, float{});
    run.weights = converted<float>(download(working));
  } else {
    auto working = upload(converted<ss::bf16>(run.weights));
    ss::buffer<std::int8_t> remainder(device, working.size());
    if (run.storage == muon_storage::split) {
      step(ss::split_weights{working.span(), remainder.span()}, ss::bf16{}, ss::bf16{});
    } else {
      step(working.span(), ss::bf16{}, ss::bf16{});
    }
    run.weights = converted<float>(download(working));
  }
}

}  // namespace test
