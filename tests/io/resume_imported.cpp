// resume_imported CHECKPOINT < JOB: three ranks build the optimizer that the JSON in JOB describes,
// load the checkpoint, and step with the job's gradients. It prints the warnings, step counts and
// weights as JSON, for importing.py to judge.

#include <algorithm>
#include <cstddef>
#include <exception>
#include <iostream>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include <nlohmann/json.hpp>

#include <shardstep/io.hpp>
#include <shardstep/shardstep.hpp>

namespace {

namespace ss = shardstep;
using nlohmann::json;
using rule = std::variant<ss::adam, ss::adamw, ss::lion, ss::adagrad, ss::sgd, ss::momentum_sgd>;

/// A group is its rule's name and then its fields, in their order.
rule rule_of(const json& group) {
  const auto name = group.at(0).get<std::string>();
  const auto field = [&](std::size_t number) { return group.at(number).get<double>(); };
  if (name == "adam") {
    return ss::adam{field(1), field(2), field(3), field(4), field(5)};
  }
  if (name == "adamw") {
    return ss::adamw{field(1), field(2), field(3), field(4), field(5)};
  }
  if (name == "lion") {
    return ss::lion{field(1), field(2), field(3), field(4)};
  }
  if (name == "adagrad") {
    return ss::adagrad{field(1), field(2), field(3), field(4)};
  }
  if (name == "sgd") {
    return ss::sgd{field(1), field(2)};
  }
  return ss::momentum_sgd{field(1), field(2), field(3), field(4), group.at(5).get<bool>()};
}

ss::layout layout_of(const json& tensors) {
  std::vector<ss::tensor_spec> specs;
  for (const auto& [name, tensor] : tensors.items()) {
    specs.push_back({.name = name,
                     .shape = tensor.at("shape").get<std::vector<std::size_t>>(),
                     .lr_factor = tensor.value("lr_factor", 1.0),
                     .decay_factor = tensor.value("decay_factor", 1.0),
                     .frozen = tensor.value("frozen", false),
                     .group = tensor.value("group", std::size_t{0})});
  }
  ss::layout model;
  model.add_unit("all", specs);
  return model;
}

/// A trained tensor that `given` lacks is unused in this step.
void step_with(ss::any_optimizer<>& optimizer, const json& given) {
  auto gradients = optimizer.gradients(ss::unit_id{0});
  for (const ss::tensor_id tensor : optimizer.layout().tensors()) {
    const ss::tensor_spec& spec = optimizer.layout().tensor(tensor);
    if (given.contains(spec.name)) {
      std::ranges::copy(given.at(spec.name).get<std::vector<float>>(),
                        std::get<std::span<float>>(gradients[tensor]).begin());
    } else if (!spec.frozen) {
      gradients.mark_unused(tensor);
    }
  }
  optimizer.reduce(std::move(gradients));
  optimizer.step();
}

json resume(const std::string& checkpoint, const json& job, ss::communicator_ref ranks) {
  std::vector<rule> rules;
  for (const json& group : job.at("groups")) {
    rules.push_back(rule_of(group));
  }
  ss::any_optimizer<> optimizer(layout_of(job.at("tensors")), rules, ss::precision_id::fp32,
                                ss::zero_stage{3}, ranks,
                                {.max_grad_norm = job.value("max_grad_norm", 0.0),
                                 .skip_unused = job.value("skip_unused", false)});
  const ss::loaded_checkpoint loaded = ss::load_checkpoint(optimizer, checkpoint);
  json result{{"warnings", loaded.warnings}, {"step", loaded.step}};
  for (const json& gradients : job.at("gradients")) {
    step_with(optimizer, gradients);
  }
  for (const ss::tensor_id tensor : optimizer.layout().tensors()) {
    const ss::tensor_spec& spec = optimizer.layout().tensor(tensor);
    std::vector<float> weights(spec.size());
    optimizer.read(tensor, 0, weights);
    result["weights"][spec.name] = weights;
  }
  return result;
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv, argv + argc);
  const json job = json::parse(std::cin);
  ss::run_ranks(3, [&](ss::thread_communicator& ranks) {
    const json result = resume(words.at(1), job, ranks);
    if (ranks.rank() == 0) {
      std::cout << result << '\n';
    }
  });
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
