#include "cuda/trainer.hpp"

#include <cstdint>
#include <numeric>
#include <optional>
#include <utility>
#include <variant>

#include "support/floats.hpp"

namespace test::gpu {
namespace {

float* floats(const device_bytes& memory) { return reinterpret_cast<float*>(memory.get()); }

std::vector<std::size_t> starts_of(const ss::layout& model) {
  std::vector<std::size_t> starts{0};
  for (const ss::tensor_id id : model.tensors()) {
    starts.push_back(starts.back() + model.tensor(id).size());
  }
  return starts;
}

/// Calls `visit(iteration, micro_batch)` for the whole job.
template <class Visit>
void for_each_batch(const job& run, Visit visit) {
  int iteration = 0;
  for (const int count : run.micro_batches) {
    for (int batch = 0; batch < count; ++batch) {
      visit(iteration, batch);
    }
    ++iteration;
  }
}

}  // namespace

job job_at(int stage, int ranks, offload what, ss::precision_id precision) {
  job run = test::job_at(stage, ranks, precision);
  const bool adamw =
      precision == ss::precision_id::mixed_fp16 || precision == ss::precision_id::compact;
  run.how.rule = busy_rules.at(adamw ? 0 : 2);
  // Enough equal units that they take turns in the buffers, and do not each get one.
  for (const std::string name : {"fourth", "fifth", "sixth", "seventh", "eighth"}) {
    run.how.layout.add_unit(name, {{.name = name, .shape = {300}}});
  }
  run.how.options.max_grad_norm = 1.0;
  run.how.options.reduce_buffer_bytes = 2048;
  run.how.options.offload = {
      .states = what != offload::none ? ss::tier::host : ss::tier::device,
      .weights = what == offload::weights ? ss::tier::host : ss::tier::device,
      .chunk_size = 256,
      .threads = 1};
  return run;
}

trainer::trainer(job run, ss::communicator_ref ranks)
    : run_(std::move(run)),
      starts_(starts_of(run_.how.layout)),
      size_(offset(static_cast<int>(run_.micro_batches.size()), 0, {})),
      gradients_(allocate_on_device(size_ * sizeof(float))),
      seen_forwards_(allocate_on_device(size_ * sizeof(float))),
      seen_backwards_(allocate_on_device(size_ * sizeof(float))) {
  std::vector<float> values;
  for_each_batch(run_, [&](int iteration, int batch) {
    for (const ss::tensor_id id : run_.how.layout.tensors()) {
      const std::size_t size = run_.how.layout.tensor(id).size();
      for (site at{iteration, batch, ranks.rank(), id}; at.index < size; ++at.index) {
        values.push_back(run_.gradient_at(at));
      }
    }
  });
  copy_now(queue_, gradients_.get(), values.data(), size_ * sizeof(float));
  held_ = make_optimizer(run_.how, ranks, queue_);
}

bool trainer::omits(int iteration, int micro_batch, ss::unit_id id) const {
  return run_.omits && run_.omits(iteration, micro_batch, id);
}

std::size_t trainer::offset(int iteration, int micro_batch, ss::tensor_id tensor) const {
  const auto first = run_.micro_batches.begin();
  const auto batch =
      static_cast<std::size_t>(std::accumulate(first, first + iteration, micro_batch));
  return batch * starts_.back() + starts_[ss::index_of(tensor)];
}

void trainer::look_at(ss::unit_id id, int micro_batch, const device_bytes& log) {
  phase = "gather";
  const handle weights = held_->gather(id);
  for (const ss::tensor_id tensor : run_.how.layout.unit(id).tensors) {
    weights->widen(tensor, floats(log) + offset(iteration(), micro_batch, tensor));
  }
}

void trainer::add_gradients(unit& gradients, ss::unit_id id, int micro_batch,
                            ss::part share) const {
  for (const ss::tensor_id tensor : run_.how.layout.unit(id).tensors) {
    if (const ss::tensor_spec& spec = run_.how.layout.tensor(tensor); !spec.frozen) {
      gradients.add(tensor, share.of(spec.size()),
                    floats(gradients_) + offset(iteration(), micro_batch, tensor),
                    static_cast<float>(held_->loss_scale()));
    }
  }
}

void trainer::forward(int micro_batch) {
  if (!std::exchange(initialized_, true)) {
    phase = "initialize";
    held_->initialize(fill_initial);
  }
  for (const ss::unit_id id : run_.how.layout.units()) {
    look_at(id, micro_batch, seen_forwards_);
  }
}

void trainer::backward(int micro_batch, const std::function<void(ss::unit_id)>& before_unit) {
  const std::vector<ss::unit_id>& units = run_.how.layout.units();
  const auto open = [&](ss::unit_id id) {
    phase = "gradients";
    return held_->gradients(id);
  };
  handle tied = open(units.front());
  add_gradients(*tied, units.front(), micro_batch, {0, 2});
  for (auto id = units.rbegin(); id != units.rend(); ++id) {
    if (before_unit) {
      before_unit(*id);
    }
    if (!omits(iteration(), micro_batch, *id)) {
      look_at(*id, micro_batch, seen_backwards_);
      const bool is_tied = *id == units.front();
      handle gradients = is_tied ? std::exchange(tied, nullptr) : open(*id);
      add_gradients(*gradients, *id, micro_batch, is_tied ? ss::part{1, 2} : ss::part{});
      phase = "reduce";
      held_->reduce(std::move(gradients));
    }
  }
}

void trainer::step() {
  if (run_.lr) {
    held_->set_lr(run_.lr(iteration()));
  }
  phase = "step";
  reports_.push_back(held_->step({run_.grad_scale}));
}

void trainer::iterate() {
  for (int batch = 0; batch < run_.micro_batches.at(reports_.size()); ++batch) {
    forward(batch);
    backward(batch);
  }
  step();
}

std::uint64_t trainer::hash_of(const device_bytes& log) const {
  std::vector<float> seen(size_);
  copy_now(queue_, seen.data(), log.get(), size_ * sizeof(float));
  const ss::layout& model = this->model();
  std::uint64_t hash = 0;
  for_each_batch(run_, [&](int iteration, int batch) {
    for (auto id = model.units().rbegin(); id != model.units().rend(); ++id) {
      for (const ss::tensor_id tensor : model.unit(*id).tensors) {
        const std::size_t size = omits(iteration, batch, *id) ? 0 : model.tensor(tensor).size();
        for (const float weight : std::span{seen}.subspan(offset(iteration, batch, tensor), size)) {
          hash = (hash * 1'000'003) + bits_of(weight);
        }
      }
    }
  });
  return hash;
}

outcome trainer::finish() {
  while (reports_.size() < run_.micro_batches.size()) {
    iterate();
  }
  const ss::layout& model = run_.how.layout;
  outcome seen;
  seen.states.resize(
      std::visit([]<class Rule>(const Rule&) { return Rule::state_count; }, run_.how.rule));
  phase = "read";
  for (const ss::tensor_id id : model.tensors()) {
    const ss::tensor_spec& spec = model.tensor(id);
    for (std::size_t k = 0; k < seen.states.size(); ++k) {
      auto& state = seen.states[k].emplace_back(spec.frozen ? 0 : spec.size(), quiet_nan);
      if (!spec.frozen) {
        held_->read_state(k, id, state);
      }
    }
    held_->read(id, seen.weights.emplace_back(spec.size(), quiet_nan));
  }
  phase = "gather";
  for (const ss::tensor_id id : model.tensors()) {
    std::vector<float>& working = seen.working.emplace_back(model.tensor(id).size());
    held_->gather(model.unit_of(id))->widen(id, floats(gradients_));
    copy_now(queue_, working.data(), gradients_.get(), working.size() * sizeof(float));
  }
  seen.reports = reports_;
  seen.gathered_hash = hash_of(seen_backwards_);
  if (hash_of(seen_forwards_) != seen.gathered_hash) {
    seen.gathered_hash = 0;
  }
  seen.step_count = held_->step_count();
  seen.loss_scale = held_->loss_scale();
  return seen;
}

outcome interrupted(trainer& self) {
  self.forward();
  self.backward();
  self.phase = "discard";
  self->discard_gradients();
  self.backward();
  self.forward();
  self.step();

  const ss::tensor_id first{};
  std::vector<float> kept(self.model().tensor(first).size());
  self.phase = "read";
  self->read(first, kept);
  self.forward();
  self.phase = "write";
  self->write(first, std::vector<float>(kept.size()));
  self->write(first, kept);
  self.backward();
  self.step();
  return self.finish();
}

void on_threads(int size, const std::function<void(ss::communicator_ref)>& work) {
  on_ranks(size, [&](ss::communicator_ref ranks) {
    work(ranks);
    return std::string{};
  });
}

std::string difference_in_training(const job& run, const outcome& expected,
                                   const std::function<outcome(trainer&)>& script,
                                   const launcher& launch) {
  // A rank that is another process leaves its place empty here, and checks its own.
  std::vector<std::optional<outcome>> outcomes(static_cast<std::size_t>(run.ranks));
  launch(run.ranks, [&](ss::communicator_ref ranks) {
    trainer self(run, ranks);
    outcomes[static_cast<std::size_t>(ranks.rank())] = script(self);
  });
  for (std::size_t rank = 0; rank < outcomes.size(); ++rank) {
    const std::optional<outcome>& seen = outcomes[rank];
    if (const std::string found = seen ? difference(*seen, expected) : std::string{none};
        found != none) {
      return "rank " + std::to_string(rank) + ": " + found;
    }
  }
  return std::string{none};
}

}  // namespace test::gpu
