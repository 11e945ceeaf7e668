#include "c/job.hpp"

#include <cmath>
#include <cstdint>
#include <future>
#include <stdexcept>
#include <utility>

#include <shardstep/steps.hpp>

namespace test::c {
namespace {

namespace ss = shardstep;

template <class T>
std::vector<std::byte> gradient_in(std::span<const std::byte> weights, int step, int rank,
                                   double loss_scale) {
  std::vector<T> elements(weights.size() / sizeof(T));
  std::memcpy(static_cast<void*>(elements.data()), weights.data(), weights.size());
  std::vector<float> values(elements.size());
  ss::convert(ss::cpu<>{}, std::span{elements}, std::span{values});
  for (std::size_t i = 0; i < values.size(); ++i) {
    const double target = std::cos(static_cast<double>(i) + step + 7 * rank);
    values[i] = static_cast<float>(loss_scale * 0.01 * (values[i] - target));
  }
  ss::convert(ss::cpu<>{}, std::span{values}, std::span{elements});
  const auto bytes = std::as_bytes(std::span{elements});
  return {bytes.begin(), bytes.end()};
}

int fill_first_weights(void* /*user*/, std::size_t tensor, std::size_t first, float* values,
                       std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) {
    values[i] = first_weight(tensor, first + i);
  }
  return 0;
}

}  // namespace

void ok(shardstep_status status) {
  if (status != SHARDSTEP_OK) {
    throw std::runtime_error(shardstep_last_error());
  }
}

std::string refusal(shardstep_status status, shardstep_status expected) {
  return status == expected ? shardstep_last_error() : "(status " + std::to_string(status) + ")";
}

handle<shardstep_ranks> one_rank() {
  shardstep_ranks* ranks = nullptr;
  ok(shardstep_ranks_create_threads(1, 0, &ranks));
  return {ranks, shardstep_ranks_destroy};
}

void on_threads(int count, const std::function<void(shardstep_ranks*)>& work) {
  std::vector<shardstep_ranks*> all(static_cast<std::size_t>(count));
  ok(shardstep_ranks_create_threads(count, 60, all.data()));
  std::vector<std::future<void>> threads;
  threads.reserve(all.size());
  for (shardstep_ranks* ranks : all) {
    threads.push_back(std::async(std::launch::async, [&work, ranks] {
      work(handle<shardstep_ranks>(ranks, shardstep_ranks_destroy).get());
    }));
  }
  for (std::future<void>& thread : threads) {
    thread.get();
  }
}

ss::layout model_with(std::size_t groups) {
  ss::layout model;
  model.add_unit(
      "block",
      {{.name = "qkv", .shape = {32, 96}, .matrix = {.inputs_first = true, .splits = {32, 64}}},
       {.name = "bias", .shape = {77}, .decay_factor = 0, .group = 1 % groups}});
  model.add_unit("head", {{.name = "table", .shape = {33}, .frozen = true},
                          {.name = "out", .shape = {9, 50}, .lr_factor = 0.5, .group = 2 % groups},
                          {.name = "gain", .shape = {1001}, .group = 3 % groups}});
  return model;
}

handle<shardstep_layout> layout_of(const ss::layout& model) {
  shardstep_layout* made = nullptr;
  ok(shardstep_layout_create(&made));
  handle<shardstep_layout> layout(made, shardstep_layout_destroy);
  for (const ss::unit_id unit : model.units()) {
    std::vector<shardstep_tensor_spec> tensors;
    for (const ss::tensor_id tensor : model.unit(unit).tensors) {
      const ss::tensor_spec& from = model.tensor(tensor);
      shardstep_tensor_spec& to = tensors.emplace_back(shardstep_default_tensor_spec(
          from.name.c_str(), from.shape.extents().data(), from.shape.extents().size()));
      to.frozen = from.frozen;
      to.inputs_first = from.matrix.inputs_first;
      to.splits = from.matrix.splits.data();
      to.split_count = from.matrix.splits.size();
      to.lr_factor = from.lr_factor;
      to.decay_factor = from.decay_factor;
      to.group = from.group;
    }
    ok(shardstep_layout_add_unit(made, model.unit(unit).name.c_str(), tensors.data(),
                                 tensors.size()));
  }
  return layout;
}

float first_weight(std::size_t tensor, std::size_t index) {
  return std::sin(static_cast<float>(index + 100 * tensor));
}

bool is_unused(std::size_t tensor, int step) { return tensor == 4 && step == 2; }

std::vector<std::byte> gradient_of(shardstep_precision precision,
                                   std::span<const std::byte> weights, int step, int rank,
                                   double loss_scale) {
  if (precision == SHARDSTEP_FP32) {
    return gradient_in<float>(weights, step, rank, loss_scale);
  }
  return precision == SHARDSTEP_MIXED_FP16 ? gradient_in<ss::fp16>(weights, step, rank, loss_scale)
                                           : gradient_in<ss::bf16>(weights, step, rank, loss_scale);
}

trainer::trainer(const job& run, shardstep_ranks* ranks, device_memory memory)
    : run_(run),
      rank_(shardstep_rank(ranks)),
      memory_(std::move(memory)),
      model_(model_with(run.rules.size())) {
  const std::vector<shardstep_buffers> buffers = allocate_own_buffers();
  shardstep_options options = run.options;
  options.buffers = buffers.data();
  options.buffer_count = buffers.size();
  shardstep_optimizer* made = nullptr;
  ok(shardstep_optimizer_create(layout_of(model_).get(), run.rules.data(), run.rules.size(),
                                run.precision, run.stage, ranks, &options, &made));
  optimizer_.reset(made);
  ok(shardstep_initialize(made, fill_first_weights, nullptr));
}

std::size_t trainer::bytes_of(std::size_t tensor) const {
  return model_.tensor(ss::tensor_id{tensor}).size() * (run_.precision == SHARDSTEP_FP32 ? 4 : 2);
}

std::vector<shardstep_buffers> trainer::allocate_own_buffers() {
  if (run_.lent == lending::none) {
    return {};
  }
  std::size_t total = 0;
  for (std::size_t tensor = 0; tensor < model_.tensors().size(); ++tensor) {
    total += bytes_of(tensor);
  }
  own_ = memory_.allocate(2 * total);
  memory_.copy(own_.get(), std::vector<std::byte>(2 * total).data(), 2 * total);
  std::size_t first = 0;
  for (const ss::tensor_id tensor : model_.tensors()) {
    const std::size_t size = model_.tensor(tensor).size();
    own_tensors_.push_back({own_.get() + first, size, own_.get() + total + first, size});
    first += bytes_of(ss::index_of(tensor));
  }
  const shardstep_buffers flat{own_.get(), model_.parameters(), own_.get() + total,
                               model_.parameters()};
  return run_.lent == lending::flat ? std::vector{flat} : own_tensors_;
}

void trainer::backward(std::size_t tensor, const void* weights, void* gradient, int step) {
  double scale = 0;
  ok(shardstep_loss_scale(get(), &scale));
  std::vector<std::byte> bytes(bytes_of(tensor));
  memory_.copy(bytes.data(), weights, bytes.size());
  memory_.copy(gradient, gradient_of(run_.precision, bytes, step, rank_, scale).data(),
               bytes.size());
  if (is_unused(tensor, step)) {
    ok(shardstep_mark_unused(get(), tensor));
  }
}

void trainer::train(int step) {
  for (std::size_t unit = model_.units().size(); unit-- > 0;) {
    const std::vector<ss::tensor_id>& ids = model_.unit(ss::unit_id{unit}).tensors;
    if (run_.lent != lending::none) {
      for (const ss::tensor_id id : ids) {
        const shardstep_buffers& own = own_tensors_[ss::index_of(id)];
        backward(ss::index_of(id), own.weights, own.gradients, step);
      }
      if (unit > 0) {  // The step reduces the other.
        ok(shardstep_reduce(get(), unit));
      }
      continue;
    }
    std::vector<const void*> weights(ids.size());
    std::vector<void*> gradients(ids.size());
    ok(shardstep_gather(get(), unit, weights.data(), weights.size()));
    ok(shardstep_open_gradients(get(), unit, false, gradients.data(), gradients.size()));
    for (std::size_t i = 0; i < ids.size(); ++i) {
      if (gradients[i] != nullptr) {
        backward(ss::index_of(ids[i]), weights[i], gradients[i], step);
      }
    }
    ok(shardstep_reduce(get(), unit));
    ok(shardstep_release(get(), unit));
  }
  shardstep_step_options options = shardstep_default_step_options();
  options.grad_scale = 0.5;
  options.report_norms = true;
  const shardstep_report* report = nullptr;
  ok(shardstep_set_lr(get(), 0.01 / step));
  ok(shardstep_optimizer_step(get(), &options, &report));
  reports_.insert(reports_.end(),
                  {static_cast<double>(report->step), report->grad_norm, report->clip_factor,
                   report->loss_scale, report->norms[3].gradient, report->norms[3].weights});
}

record trainer::tensors() const {
  record all;
  for (std::size_t tensor = 0; tensor < model_.tensors().size(); ++tensor) {
    const ss::tensor_spec& spec = model_.tensor(ss::tensor_id{tensor});
    std::int64_t steps = 0;
    ok(shardstep_steps_of(get(), tensor, &steps));
    all.push_back(static_cast<double>(steps));
    std::vector<float> values(spec.size());
    ok(shardstep_read(get(), tensor, 0, values.data(), values.size()));
    all.insert(all.end(), values.begin(), values.end());
    if (!spec.frozen && run_.rules[spec.group].kind != SHARDSTEP_SGD) {
      ok(shardstep_read_state(get(), 0, tensor, 0, values.data(), values.size()));
      all.insert(all.end(), values.begin(), values.end());
    }
  }
  return all;
}

record trainer::finish() {
  for (int step = 1; step <= job::steps; ++step) {
    train(step);
  }
  record all = reports_;
  const record rest = tensors();
  all.insert(all.end(), rest.begin(), rest.end());
  return all;
}

record same_on_threads(int ranks, const std::function<record(shardstep_ranks*)>& work) {
  std::vector<record> records(static_cast<std::size_t>(ranks));
  on_threads(ranks, [&](shardstep_ranks* mine) {
    records[static_cast<std::size_t>(shardstep_rank(mine))] = work(mine);
  });
  if (records != std::vector(records.size(), records[0])) {
    throw std::runtime_error("the ranks' records differ");
  }
  return records[0];
}

record run_on_threads(const job& run, int ranks) {
  return same_on_threads(ranks, [&](shardstep_ranks* mine) { return trainer(run, mine).finish(); });
}

}  // namespace test::c
