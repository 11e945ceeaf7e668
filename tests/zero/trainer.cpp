#include "zero/trainer.hpp"

#include <stdexcept>
#include <utility>
#include <variant>

#include <sys/utsname.h>
#include <unistd.h>

#include "support/floats.hpp"

namespace {

thread_local std::string made_up_host;

}  // namespace

/// Takes the place of the C library's, so that ranks can pretend to be on several hosts.
extern "C" int gethostname(char* name, std::size_t len) noexcept {
  utsname real{};
  uname(&real);
  const std::string chosen = made_up_host.empty() ? real.nodename : made_up_host;
  name[chosen.copy(name, len - 1)] = '\0';
  return 0;
}

namespace test {

void fill_initial(ss::tensor_id tensor, std::size_t first, std::span<float> values) {
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = initial_weight(tensor, first + i);
  }
}

trainer::trainer(job run, ss::communicator_ref communicator)
    : run_(std::move(run)), rank_(communicator.rank()) {
  made_up_host = run_.hosts.empty()
                     ? ""
                     : "host" + std::to_string(run_.hosts.at(static_cast<std::size_t>(rank_)));
  held = make_optimizer(run_.how, communicator);
  made_up_host.clear();
  held->initialize(fill_initial);
}

ss::unit_id trainer::unit(std::string_view name) const { return run_.how.layout.find_unit(name); }

ss::tensor_id trainer::tensor(std::string_view name) const {
  return run_.how.layout.find_tensor(name);
}

void trainer::fill(const handle& gradients, int micro_batch) const {
  const auto scale = static_cast<float>(held->loss_scale());
  for (const ss::tensor_id id : run_.how.layout.unit(gradients->unit()).tensors) {
    if (const ss::tensor_spec& spec = run_.how.layout.tensor(id); !spec.frozen) {
      std::vector<float> values(spec.size());
      for (site at{iteration(), micro_batch, rank(), id}; at.index < values.size(); ++at.index) {
        values[at.index] = scale * run_.gradient_at(at);
      }
      gradients->add(id, values);
    }
  }
}

void trainer::backward(ss::unit_id unit, int micro_batch) {
  const handle weights = held->gather(unit);
  for (const ss::tensor_id id : run_.how.layout.unit(unit).tensors) {
    for (const float weight : weights->values(id)) {
      gathered_hash_ = (gathered_hash_ * 1'000'003) + bits_of(weight);
    }
  }
  const handle gradients = held->gradients(unit);
  fill(gradients, micro_batch);
  held->reduce(gradients);
}

void trainer::backward() {
  const auto& units = run_.how.layout.units();
  for (int batch = 0; batch < run_.micro_batches.at(reports_.size()); ++batch) {
    for (std::size_t left = units.size(); left > 0; --left) {
      const ss::unit_id next = units[left - 1];
      if (!run_.omits || !run_.omits(iteration(), batch, next)) {
        backward(next, batch);
      }
    }
  }
}

void trainer::step() {
  if (run_.lr) {
    held->set_lr(run_.lr(iteration()));
  }
  reports_.push_back(held->step({run_.grad_scale}));
}

void trainer::iterate() {
  backward();
  step();
}

outcome trainer::finish() {
  while (reports_.size() < run_.micro_batches.size()) {
    iterate();
  }
  return snapshot();
}

outcome trainer::snapshot() const {
  const std::size_t state_count =
      std::visit([]<class Rule>(const Rule&) { return Rule::state_count; }, run_.how.rule);
  outcome seen{{},
               {},
               std::vector<tensors>(state_count),
               reports_,
               gathered_hash_,
               held->step_count(),
               held->loss_scale()};
  for (const ss::unit_id unit : run_.how.layout.units()) {
    const handle weights = held->gather(unit);
    for (const ss::tensor_id id : run_.how.layout.unit(unit).tensors) {
      const ss::tensor_spec& spec = run_.how.layout.tensor(id);
      seen.working.push_back(weights->values(id));
      held->read(id, 0, seen.weights.emplace_back(spec.size(), quiet_nan));
      for (std::size_t k = 0; k < state_count; ++k) {
        auto& state = seen.states[k].emplace_back(spec.frozen ? 0 : spec.size(), quiet_nan);
        if (!spec.frozen) {
          held->read_state(k, id, 0, state);
        }
      }
    }
  }
  return seen;
}

std::string error_of(const std::function<void()>& call) {
  const auto typed = [](const char* type, const std::exception& error) {
    return std::string{type} + ": " + error.what();
  };
  try {
    call();
  } catch (const ss::usage_error& error) {
    return typed("usage_error", error);
  } catch (const ss::communication_error& error) {
    return typed("communication_error", error);
  } catch (const ss::resource_error& error) {
    return typed("resource_error", error);
  } catch (const ss::loss_scale_error& error) {
    return typed("loss_scale_error", error);
  } catch (const std::exception& error) {
    return typed("exception", error);
  }
  return std::string{no_error};
}

std::vector<std::string> on_ranks(int ranks,
                                  const std::function<std::string(ss::communicator_ref)>& work,
                                  std::chrono::duration<double> timeout) {
  std::vector<std::string> results(static_cast<std::size_t>(ranks));
  const auto run = [&](ss::thread_communicator& self) {
    results[static_cast<std::size_t>(self.rank())] = work(self);
  };
  ss::run_ranks(ranks, run, {.timeout = timeout});
  return results;
}

outcome train(const job& run, const std::function<outcome(trainer&)>& script) {
  std::vector<outcome> outcomes(static_cast<std::size_t>(run.ranks));
  on_ranks(run.ranks, [&](ss::communicator_ref ranks) {
    trainer self(run, ranks);
    outcomes[static_cast<std::size_t>(ranks.rank())] = script(self);
    return std::string{};
  });
  for (std::size_t rank = 1; rank < outcomes.size(); ++rank) {
    if (const std::string found = difference(outcomes[rank], outcomes[0]); found != none) {
      throw std::runtime_error("rank " + std::to_string(rank) + " differs from rank 0: " + found);
    }
  }
  return std::move(outcomes[0]);
}

}  // namespace test
