#include "groups/group_job.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <stdexcept>
#include <utility>

#include "muon/compiled.hpp"

namespace test::groups {

ss::layout mixed_model() {
  ss::layout model;
  model.add_unit("embedding", {{.name = "wte", .shape = {50, 47}, .group = 1}});
  model.add_unit("attention",
                 {{.name = "qkv", .shape = {48, 24}, .matrix = {.splits = {24, 12, 12}}},
                  {.name = "bias", .shape = {48}, .decay_factor = 0, .group = 4},
                  {.name = "base", .shape = {300}, .frozen = true},
                  {.name = "layerwise", .shape = {1500}, .lr_factor = 0.5, .group = 2},
                  {.name = "up", .shape = {12, 40}, .matrix = {.inputs_first = true}}});
  model.add_unit("experts", {{.name = "rare experts", .shape = {5, 13, 21}},
                             {.name = "rare router", .shape = {700}, .group = 1},
                             {.name = "rare gate", .shape = {900}, .group = 3},
                             {.name = "rare scale", .shape = {333}, .group = 2}});
  model.add_unit("head", {{.name = "gain", .shape = {70}, .group = 3},
                          {.name = "empty", .shape = {0, 4}},
                          {.name = "small", .shape = {6, 5}}});
  return model;
}

std::vector<rule> mixed_rules() {
  return {ss::muon{.lr = 0.02, .products = ss::matrix_products::fp32},
          ss::adamw{.lr = 0.01, .weight_decay = 0.3}, ss::lamb{.lr = 0.05, .weight_decay = 0.1},
          ss::momentum_sgd{.lr = 0.1, .dampening = 0.2, .weight_decay = 0.1},
          ss::sgd{.lr = 0.1, .weight_decay = 0.1}};
}

group_job at(group_job run, int stage, int ranks) {
  run.stage = stage;
  run.ranks = ranks;
  return run;
}

group_job offloaded(group_job run, ss::tier where, const std::string& folder) {
  const ss::offload_options before = run.options.offload;
  run.options.offload = ss::offload_options::to(where, ss::zero_stage{run.stage}, folder);
  run.options.offload.chunk_size = before.chunk_size;
  run.options.offload.file_chunk_size = before.file_chunk_size;
  return run;
}

std::string name_of(const group_job& run) {
  return ss::detail::concat(ss::name_of(run.precision), " at stage ", run.stage, " on ", run.ranks,
                            " ranks in ", run.options.replicas, " replicas, states in tier ",
                            static_cast<int>(run.options.offload.states));
}

float first_weight(std::size_t tensor, std::size_t index) {
  return static_cast<float>(((index * index * 7) + (index * 3) + (tensor * 11)) % 127) / 128 - 0.5F;
}

float mean_gradient(int iteration, std::size_t tensor, std::size_t index) {
  const std::size_t mixed =
      (index + 1) * (index + 3 + static_cast<std::size_t>(iteration)) * (index + (tensor * 5) + 7);
  return (static_cast<float>(mixed % 1009 % 65) - 32) / 32;
}

bool has_gradient(int iteration, const std::string& tensor) {
  return !tensor.starts_with("rare") || iteration % 2 == 1;
}

std::string difference(const results& actual, const results& expected) {
  for (const auto& [name, field] : {std::pair{"weights", &results::weights},
                                    {"working weights", &results::working},
                                    {"states", &results::states},
                                    {"EMA", &results::ema},
                                    {"EMA as working weights", &results::ema_working}}) {
    if (const std::string found = test::difference(actual.*field, expected.*field); found != none) {
      return name + (": " + found);
    }
  }
  const auto [its, theirs] = std::mismatch(actual.norms.rbegin(), actual.norms.rend(),
                                           expected.norms.rbegin(), expected.norms.rend());
  if (its != actual.norms.rend() && theirs != expected.norms.rend()) {
    return "norms";
  }
  return actual.steps == expected.steps ? std::string{none} : "step counts";
}

rank_options::rank_options(const group_job& run, const device_allocator& allocate)
    : options(run.options) {
  if (run.lends != lending::none) {
    const auto type =
        std::visit([]<class P>(P /*policy*/) { return ss::detail::format_of<typename P::working>; },
                   ss::detail::policy_of(run.precision));
    options.buffers = memory.emplace(run.model, run.lends, type, allocate).buffers;
  }
}

rank_loop::rank_loop(group_job run, const rank_options& own, ss::detail::engine& borrowed, int rank,
                     device_copy copy)
    : run_(std::move(run)),
      lent_(own.memory ? &*own.memory : nullptr),
      engine_(borrowed),
      rank_(rank),
      copy_(std::move(copy)) {
  const auto fill = [](ss::tensor_id tensor, std::size_t first, std::span<float> values) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i] = first_weight(ss::index_of(tensor), first + i);
    }
  };
  if (lent_ == nullptr) {
    engine_.initialize(fill);
    return;
  }
  ss::detail::with_element(engine_.formats().working, [&]<class T>(T /*element*/) {
    for (std::size_t t = 0; t < lent_->tensors.size(); ++t) {
      const ss::detail::any_span weights = lent_->tensors[t].weights;
      std::vector<T> values(weights.size());
      for (std::size_t i = 0; i < values.size(); ++i) {
        values[i] = T(first_weight(t, i));
      }
      if (!values.empty()) {
        copy_(weights.bytes.data(), values.data(), weights.bytes.size());
      }
    }
  });
}

bool rank_loop::uses(int iteration, const ss::tensor_spec& spec) const {
  return !spec.name.starts_with("rare") ||
         (has_gradient(iteration, spec.name) && rank_ == iteration % run_.ranks);
}

std::vector<float> rank_loop::own_gradient(int iteration, ss::tensor_id tensor) const {
  const ss::tensor_spec& spec = run_.model.tensor(tensor);
  const auto ranks = static_cast<float>(run_.ranks);
  const auto scale = static_cast<float>(engine_.control().scaler.scale());
  const bool is_rare = spec.name.starts_with("rare");
  const bool is_used = uses(iteration, spec);
  std::vector<float> values(spec.frozen ? 0 : spec.size(), std::numeric_limits<float>::quiet_NaN());
  for (std::size_t i = 0; i < values.size() && is_used; ++i) {
    const float mean = mean_gradient(iteration, ss::index_of(tensor), i);
    values[i] = scale * (is_rare ? mean * ranks
                                 : mean + ((static_cast<float>(2 * rank_) - ranks + 1) / 32));
  }
  return values;
}

void rank_loop::backward(int iteration, ss::unit_id unit) {
  ss::detail::with_element(engine_.formats().gradient, [&]<class T>(T /*element*/) {
    ss::unit_view<T> gradients(
        lent_ == nullptr ? engine_.open_gradients(unit, ss::gradient_start::unset) : nullptr);
    for (const ss::tensor_id tensor : run_.model.unit(unit).tensors) {
      const std::vector<float> exact = own_gradient(iteration, tensor);
      const std::vector<T> values(exact.begin(), exact.end());
      if (!values.empty()) {
        copy_(lent_ == nullptr ? static_cast<void*>(gradients[tensor].data())
                               : lent_->tensors[ss::index_of(tensor)].gradients.bytes.data(),
              values.data(), values.size() * sizeof(T));
      }
      if (!uses(iteration, run_.model.tensor(tensor))) {
        lent_ == nullptr ? gradients.mark_unused(tensor) : engine_.mark_unused(tensor);
      }
    }
    if (lent_ == nullptr) {
      engine_.reduce(lease_of(gradients));
    } else if (ss::index_of(unit) % 2 == 1) {
      engine_.reduce(unit);  // The others are left to the step.
    }
  });
}

void rank_loop::run_to(int end) {
  for (auto iteration = static_cast<int>(engine_.control().steps); iteration < end; ++iteration) {
    engine_.rules().set_lr(engine_.rules().built_rates()[0] * (1 - (iteration / 16.0)));
    for (std::size_t unit = run_.model.units().size(); unit-- > 0;) {
      backward(iteration, ss::unit_id{unit});
    }
    const ss::step_report report = engine_.step({.report_norms = true});
    norms_.push_back({report.grad_norm});
    for (const ss::tensor_norms& its : report.norms) {
      norms_.back().insert(norms_.back().end(), {its.gradient, its.weights});
    }
  }
}

tensors rank_loop::read_all() const {
  tensors all;
  for (const ss::tensor_id tensor : run_.model.tensors()) {
    engine_.read(tensor, 0, all.emplace_back(run_.model.tensor(tensor).size()));
  }
  return all;
}

tensors rank_loop::gather_all() const {
  tensors all;
  for (const ss::unit_id unit : run_.model.units()) {
    ss::detail::with_element(engine_.formats().working, [&]<class T>(T /*element*/) {
      const ss::unit_view<const T> weights(engine_.gather(unit));
      for (std::size_t position = 0; position < weights.size(); ++position) {
        std::vector<T> values(weights[position].size());
        if (!values.empty()) {
          const void* own =
              lent_ != nullptr ? lent_->tensors[all.size()].weights.bytes.data() : nullptr;
          copy_(values.data(), own != nullptr ? own : weights[position].data(),
                weights[position].size_bytes());
        }
        std::vector<float>& widened = all.emplace_back(values.size());
        std::ranges::transform(values, widened.begin(), [](T x) { return static_cast<float>(x); });
      }
    });
  }
  return all;
}

results rank_loop::snapshot() const {
  results seen{};
  // The weights are read after the swap, which must have restored every bit.
  if (run_.options.ema_decay) {
    engine_.swap_ema(true);
    seen.ema = read_all();
    seen.ema_working = gather_all();
    engine_.swap_ema(false);
  }
  seen.weights = read_all();
  seen.working = gather_all();
  seen.norms = norms_;
  for (const ss::tensor_id tensor : run_.model.tensors()) {
    const ss::tensor_spec& spec = run_.model.tensor(tensor);
    const std::size_t count = spec.frozen ? 0 : engine_.rules()[spec.group].bytes.state_count;
    const std::span<float> states = seen.states.emplace_back(count * spec.size());
    for (std::size_t state = 0; state < count; ++state) {
      engine_.read_state(state, tensor, 0, states.subspan(state * spec.size(), spec.size()));
    }
    seen.steps.push_back(engine_.step_count(tensor));
  }
  return seen;
}

results rank_loop::finish() {
  run_to(run_.iterations);
  return snapshot();
}

results run_rank(const group_job& run, ss::communicator_ref ranks, const script& steps) {
  const rank_options own(run, [](std::size_t bytes) {
    const auto memory = std::make_shared<std::vector<std::byte>>(bytes);
    return std::shared_ptr<std::byte>(memory, memory->data());
  });
  ss::any_optimizer optimizer(run.model, run.rules, run.precision, ss::zero_stage{run.stage}, ranks,
                              own.options);
  ss::job_shape shape{.stage = ss::zero_stage{run.stage},
                      .ranks = run.ranks,
                      .options = own.options,
                      .one_host = true};
  for (const rule& group : run.rules) {
    shape.groups.push_back(ss::parameter_bytes::of(run.precision, group));
  }
  shape.bytes = shape.groups[0];
  if (optimizer.memory() != ss::plan_memory(run.model, shape)) {
    throw std::logic_error("the optimizer does not hold what the plan says");
  }
  rank_loop loop(run, own, engine_of(optimizer), ranks.rank(),
                 [](void* to, const void* from, std::size_t n) { std::memcpy(to, from, n); });
  return steps(loop);
}

results on_cpu(const group_job& run, const script& steps) {
  std::vector<results> all(static_cast<std::size_t>(run.ranks));
  ss::run_ranks(run.ranks, [&](ss::thread_communicator& ranks) {
    all[static_cast<std::size_t>(ranks.rank())] = run_rank(run, ranks, steps);
  });
  for (const results& its : all) {
    if (const std::string found = difference(its, all[0]); found != none) {
      throw std::logic_error("the ranks differ in their " + found);
    }
  }
  return all[0];
}

}  // namespace test::groups
