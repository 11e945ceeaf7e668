#include "zero/job.hpp"

#include <algorithm>
#include <cmath>
#include <sstream>
#include <tuple>
#include <variant>

#include "support/floats.hpp"
#include "support/half_reference.hpp"

namespace test {
namespace {

auto fields_of(const ss::step_report& report) {
  return std::tuple{report.step,        bits_of(report.grad_norm),
                    report.clip_factor, report.loss_scale,
                    report.skipped,     report.non_finite_tensor};
}

}  // namespace

ss::layout small_model() {
  ss::layout model;
  model.add_unit("embedding", {{.name = "wte", .shape = {50, 27}}});
  model.add_unit("block", {{.name = "w", .shape = {30, 30}, .lr_factor = 0.5, .decay_factor = 2},
                           {.name = "b", .shape = {30}, .decay_factor = 0},
                           {.name = "base", .shape = {20, 30}, .frozen = true},
                           {.name = "empty", .shape = {0, 4}}});
  model.add_unit("head", {{.name = "gain", .lr_factor = 3}, {.name = "out", .shape = {1279}}});
  return model;
}

float noise(const site& at) {
  std::uint64_t bits = (at.index << 8U) + ss::index_of(at.tensor);
  for (const int field : {at.iteration, at.micro_batch, at.rank, 0}) {
    bits = (bits + static_cast<std::uint64_t>(field + 2)) * 0x9e37'79b9'7f4a'7c15U;
    bits ^= bits >> 29U;
  }
  return static_cast<float>(static_cast<std::int32_t>(bits >> 32U)) * 0x1p-31F;
}

float initial_weight(ss::tensor_id tensor, std::size_t index) {
  return noise({.iteration = -1, .tensor = tensor, .index = index});
}

float job::gradient_at(const site& at) const {
  if (gradient) {
    return gradient(at);
  }
  return how.precision == ss::precision_id::fp32 ? noise(at) : std::round(noise(at) * 256) / 256;
}

job job_at(int stage, int ranks, ss::precision_id precision) {
  job run{.ranks = ranks};
  run.how.stage = stage;
  run.how.precision = precision;
  if (precision == ss::precision_id::mixed_fp16) {
    run.how.options.loss_scale = ss::loss_scaling{.initial = 64, .window = 1};
  }
  return run;
}

ss::job_shape shape_of(const job& run) {
  const auto bytes = [&]<class Rule>(const Rule& /*rule*/) {
    return ss::parameter_bytes::of(run.how.precision, Rule::state_count);
  };
  return {std::visit(bytes, run.how.rule),
          ss::zero_stage{run.how.stage},
          run.ranks,
          false,
          run.how.options,
          run.hosts.empty()};
}

std::string name_of(const job& run) {
  std::ostringstream text;
  text << std::visit([]<class Rule>(const Rule&) { return Rule::name; }, run.how.rule) << " in "
       << ss::name_of(run.how.precision) << " at stage " << run.how.stage << " on " << run.ranks
       << " ranks of " << run.how.threads << " threads, with up to "
       << run.how.options.max_micro_batches << " micro-batches"
       << (run.how.options.share_memory ? "" : ", copying") << ", " << run.how.options.replicas
       << " replicas, groups of " << run.how.options.group_size << ", hosts";
  for (const int host : run.hosts) {
    text << ' ' << host;
  }
  return text.str();
}

std::string difference(const tensors& actual, const tensors& expected) {
  if (actual.size() != expected.size()) {
    return "the numbers of tensors differ";
  }
  for (std::size_t t = 0; t < actual.size(); ++t) {
    if (actual[t].size() != expected[t].size()) {
      return "tensor " + std::to_string(t) + " has another length";
    }
    for (std::size_t i = 0; i < actual[t].size(); ++i) {
      if (bits_of(actual[t][i]) != bits_of(expected[t][i])) {
        std::ostringstream text;
        text.precision(9);
        text << "element " << i << " of tensor " << t << " is " << actual[t][i] << ", not "
             << expected[t][i];
        return text.str();
      }
    }
  }
  return std::string{none};
}

std::string difference(const outcome& actual, const outcome& expected) {
  if (const auto found = difference(actual.weights, expected.weights); found != none) {
    return "weights: " + found;
  }
  if (const auto found = difference(actual.working, expected.working); found != none) {
    return "working weights: " + found;
  }
  for (std::size_t k = 0; k < expected.states.size(); ++k) {
    if (const auto found = difference(actual.states.at(k), expected.states[k]); found != none) {
      return "state " + std::to_string(k) + ": " + found;
    }
  }
  if (!std::ranges::equal(actual.reports, expected.reports, {}, fields_of, fields_of)) {
    return "the steps' reports differ";
  }
  if (actual.gathered_hash != expected.gathered_hash) {
    return "a backward pass saw other weights";
  }
  if (actual.step_count != expected.step_count || actual.loss_scale != expected.loss_scale) {
    return "the step count or the loss scale differs";
  }
  return std::string{none};
}

float rounded(ss::precision_id precision, float value) {
  if (precision == ss::precision_id::fp32) {
    return value;
  }
  const half_reference& half =
      half_reference::of(precision == ss::precision_id::mixed_fp16 ? format::fp16 : format::bf16);
  return half.widen(half.narrow(value));
}

tensors rounded(ss::precision_id precision, tensors values) {
  for (std::vector<float>& tensor : values) {
    for (float& value : tensor) {
      value = rounded(precision, value);
    }
  }
  return values;
}

tensors filled(tensors like, float value) {
  for (std::vector<float>& tensor : like) {
    std::fill(tensor.begin(), tensor.end(), value);
  }
  return like;
}

}  // namespace test
