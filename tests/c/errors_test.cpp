// Bad input gets a status and a message that names it, and changes nothing.

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <string>
#include <thread>
#include <vector>

#include "c/job.hpp"
#include "support/catch.hpp"
#include "support/scratch_folder.hpp"

#define CHECK_REFUSED(call, text) CHECK_THAT(refusal(call), contains(text))

namespace test::c {
namespace {

/// A good call to `shardstep_step`, for a case to spoil.
struct step_arguments {
  std::array<float, 12> memory{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12};
  const shardstep_device* device = shardstep_cpu();
  shardstep_rule rule = shardstep_default_rule(SHARDSTEP_ADAMW);
  shardstep_context context = shardstep_default_context(1);
  shardstep_precision precision = SHARDSTEP_FP32;
  shardstep_arrays arrays{3, memory.data(), nullptr, &memory[3], {&memory[6], &memory[9]}};

  [[nodiscard]] shardstep_status step() const {
    return shardstep_step(device, &rule, &context, precision, &arrays);
  }
};

template <class Spoil>
void check_step_refused(const std::string& text, Spoil spoil) {
  step_arguments call;
  spoil(call);
  CHECK_REFUSED(call.step(), text);
  CHECK(call.memory == step_arguments{}.memory);
}

}  // namespace

TEST_CASE("a bad step is refused by name") {
  using call = step_arguments;
  check_step_refused("the device is NULL", [](call& c) { c.device = nullptr; });
  check_step_refused("arrays.states[1] is NULL", [](call& c) { c.arrays.states[1] = nullptr; });
  check_step_refused("arrays.master is set", [](call& c) { c.arrays.master = c.arrays.weights; });
  check_step_refused("overlap", [](call& c) { c.arrays.states[0] = &c.memory[2]; });
  check_step_refused("was not negative", [](call& c) { c.arrays.size = SIZE_MAX; });
  check_step_refused("arrays.weights is not aligned",
                     [](call& c) { c.arrays.weights = static_cast<char*>(c.arrays.weights) + 1; });
  check_step_refused("steps count from 1", [](call& c) { c.context.step = 0; });
  check_step_refused("grad_scale is 0", [](call& c) { c.context.grad_scale = 0; });
  check_step_refused("beta1 = 1.5", [](call& c) { c.rule.beta1 = 1.5; });
  check_step_refused("adamw has no momentum", [](call& c) { c.rule.momentum = 0.9; });
  check_step_refused("the precision is 6", [](call& c) { c.precision = 6; });
  check_step_refused("kind is -1", [](call& c) { c.rule = shardstep_default_rule(-1); });
  check_step_refused("call shardstep_step_muon",
                     [](call& c) { c.rule = shardstep_default_rule(SHARDSTEP_MUON); });
  check_step_refused("only for shardstep_step_rows",
                     [](call& c) { c.rule = shardstep_default_rule(SHARDSTEP_SPARSE_ADAM); });
  check_step_refused("struct_size of the rule is 0", [](call& c) { c.rule = {}; });
  check_step_refused("struct_size of the rule", [](call& c) { c.rule.struct_size -= 8; });
  check_step_refused("struct_size of the context", [](call& c) { c.context.struct_size += 8; });
  CHECK(call{}.step() == SHARDSTEP_OK);
}

TEST_CASE("defaults are written to no more of a struct than its caller has") {
  shardstep_context context{};
  context.grad_scale = -1;
  shardstep_init_context(&context, offsetof(shardstep_context, grad_scale));
  CHECK(context.struct_size == offsetof(shardstep_context, grad_scale));
  CHECK(context.grad_scale == -1);
}

TEST_CASE("each thread has its own message") {
  double norm = 0;
  CHECK_REFUSED(shardstep_grad_norm(shardstep_cpu(), 3, nullptr, 0, &norm), "element is 3");
  std::string elsewhere;
  std::thread([&] { elsewhere = refusal(shardstep_layout_create(nullptr)); }).join();
  CHECK_THAT(elsewhere, contains("the place for the new handle is NULL"));
  CHECK_THAT(shardstep_last_error(), contains("element is 3"));
}

TEST_CASE("an ISA that cannot run has a status of its own", "[.absent]") {
  CHECK_THAT(refusal(step_arguments{}.step(), SHARDSTEP_RESOURCE_ERROR),
             contains("SHARDSTEP_ISA asks for"));
}

TEST_CASE("a bad unit leaves the layout as it was") {
  const auto layout = layout_of(model_with(1));
  const std::size_t size = 4;
  std::array tensors{shardstep_default_tensor_spec("new", &size, 1),
                     shardstep_default_tensor_spec("bias", &size, 1)};
  const auto add = [&] { return shardstep_layout_add_unit(layout.get(), "u", tensors.data(), 2); };
  CHECK_REFUSED(add(), "a tensor named 'bias'");
  tensors[1] = shardstep_default_tensor_spec("other", nullptr, 1);
  CHECK_REFUSED(add(), "the shape of 'other' is NULL");
  tensors[1].shape = &size;
  tensors[1].struct_size += 8;
  CHECK_REFUSED(add(), "struct_size of the tensor spec");
  std::size_t found = 0;
  CHECK_REFUSED(shardstep_layout_find_tensor(layout.get(), "new", &found), "no tensor named 'new'");

  tensors[1].struct_size -= 8;
  ok(add());
  ok(shardstep_layout_find_unit(layout.get(), "u", &found));
  CHECK(found == 2);
  ok(shardstep_layout_find_tensor(layout.get(), "other", &found));
  CHECK(found == 6);
}

TEST_CASE("a bad optimizer is refused, and its buffers are left alone") {
  const auto ranks = one_rank();
  const auto layout = layout_of(model_with(1));
  const std::size_t size = model_with(1).parameters();
  std::vector<float> memory(2 * size, 1);
  float* const w = memory.data();
  shardstep_rule rule = shardstep_default_rule(SHARDSTEP_ADAMW);
  shardstep_options options = shardstep_default_options();
  shardstep_optimizer* made = nullptr;
  const auto create = [&](shardstep_buffers buffers, int stage = 1) {
    shardstep_options with_buffers = options;
    with_buffers.buffers = &buffers;
    with_buffers.buffer_count = 1;
    return shardstep_optimizer_create(layout.get(), &rule, 1, SHARDSTEP_FP32, stage, ranks.get(),
                                      &with_buffers, &made);
  };
  const shardstep_buffers good{w, size, w + size, size};
  CHECK_REFUSED(create({w, size, w + size - 1, size}), "overlap");
  CHECK_REFUSED(create({w, size - 1, w + size, size}), std::to_string(size - 1));
  CHECK_REFUSED(create({w, SIZE_MAX, w + size, size}), "was not negative");
  CHECK_REFUSED(create({nullptr, size, w + size, size}), "null");
  CHECK_REFUSED(create(good, 2), "stage 0 or 1");
  CHECK_REFUSED(create(good, 4), "no ZeRO stage 4");
  options.host_budget = 1000;
  CHECK_THAT(refusal(create(good), SHARDSTEP_RESOURCE_ERROR), contains("budget"));
  options.offload_states = 3;
  CHECK_REFUSED(create(good), "offload_states is 3");
  for (const std::size_t other_size : {sizeof options - 8, sizeof options + 8}) {
    options.struct_size = other_size;
    CHECK_REFUSED(create(good), "struct_size of the options is " + std::to_string(other_size));
  }

  const auto create_flat = [&](shardstep_ranks* among) {
    return shardstep_optimizer_create_flat(w, w + size, size, &rule, SHARDSTEP_FP32, 1, among,
                                           nullptr, &made);
  };
  CHECK_REFUSED(create_flat(nullptr), "ranks is NULL");
  rule = shardstep_default_rule(SHARDSTEP_LAMB);
  CHECK_REFUSED(create_flat(ranks.get()), "whole tensors");
  CHECK(made == nullptr);
  CHECK((memory == std::vector<float>(2 * size, 1)));
}

TEST_CASE("bad calls between steps change no result") {
  const scratch_folder folder;
  const std::string absent = folder.path() + "/absent";
  trainer alone(job{.stage = 3}, one_rank().get());
  shardstep_optimizer* const o = alone.get();
  std::array<const void*, 3> weights{};
  CHECK_REFUSED(shardstep_optimizer_step(nullptr, nullptr, nullptr), "the optimizer is NULL");
  CHECK_REFUSED(shardstep_gather(nullptr, 0, weights.data(), 2), "the optimizer is NULL");
  CHECK_REFUSED(shardstep_gather(o, 0, weights.data(), 3), "'block' has 2 tensors, but count is 3");
  CHECK_REFUSED(shardstep_gather(o, 2, weights.data(), 3), "there is no unit 2");
  CHECK_REFUSED(shardstep_release(o, 1), "'head' is not gathered");
  CHECK_REFUSED(shardstep_reduce(o, 1), "'head' are not open");
  CHECK_REFUSED(shardstep_mark_unused(o, 0), "'block' are not open");
  CHECK_REFUSED(shardstep_initialize(o, nullptr, nullptr), "fill is NULL");
  const std::array<float, 2> values{};
  CHECK_REFUSED(shardstep_write(o, 1, 76, values.data(), 2), "do not fit in tensor 'bias'");
  CHECK_REFUSED(shardstep_set_lr(o, -1), "lr = -1");
  const shardstep_rule lion = shardstep_default_rule(SHARDSTEP_LION);
  CHECK_REFUSED(shardstep_set_group_rule(o, 0, &lion), "rule is adamw");
  const shardstep_step_options unset{};
  CHECK_REFUSED(shardstep_optimizer_step(o, &unset, nullptr), "struct_size of the step options");
  const shardstep_step_options only_sized{sizeof only_sized, true, 0};
  CHECK_REFUSED(shardstep_optimizer_step(o, &only_sized, nullptr), "grad_scale is 0");
  shardstep_plan plan{};
  CHECK_REFUSED(shardstep_memory(o, &plan), "struct_size of the plan");
  const std::array<shardstep_entry, 2> twice{{{"a", "1"}, {"a", "2"}}};
  shardstep_save_options saving = shardstep_default_save_options();
  saving.metadata = twice.data();
  saving.metadata_count = 2;
  CHECK_REFUSED(shardstep_save_checkpoint(o, absent.c_str(), &saving, nullptr), "twice");
  CHECK_THAT(refusal(shardstep_load_weights(o, absent.c_str(), nullptr, nullptr),
                     SHARDSTEP_DAMAGED_FILE_ERROR),
             contains(absent));
  CHECK_THAT(
      refusal(shardstep_save_checkpoint(o, "/dev/null/x", nullptr, nullptr), SHARDSTEP_IO_ERROR),
      contains("/dev/null"));
  CHECK((alone.finish() == run_on_threads(job{.stage = 3}, 1)));
}

TEST_CASE("gradients that overflow at the smallest scale have a status of their own") {
  float weight = 1;
  float gradient = std::numeric_limits<float>::infinity();
  const shardstep_rule rule = shardstep_default_rule(SHARDSTEP_SGD);
  shardstep_loss_scaling scaling = shardstep_default_loss_scaling();
  scaling.initial = scaling.minimum = 4;
  scaling.hysteresis = 1;
  shardstep_options options = shardstep_default_options();
  options.loss_scale = &scaling;
  shardstep_optimizer* made = nullptr;
  ok(shardstep_optimizer_create_flat(&weight, &gradient, 1, &rule, SHARDSTEP_FP32, 0,
                                     one_rank().get(), &options, &made));
  CHECK(shardstep_optimizer_step(made, nullptr, nullptr) == SHARDSTEP_LOSS_SCALE_ERROR);
  CHECK(weight == 1);
  shardstep_optimizer_destroy(made);
}

TEST_CASE("one rank's failure reaches the other as a status") {
  std::array<std::string, 2> of_fill;
  std::array<int, 2> gathered{};
  std::string of_abort;
  on_threads(2, [&](shardstep_ranks* ranks) {
    int rank = shardstep_rank(ranks);
    const trainer mine(job{.stage = 1}, ranks);
    const shardstep_fill fill = [](void* user, std::size_t, std::size_t, float*, std::size_t) {
      return 9 * *static_cast<int*>(user);
    };
    of_fill.at(static_cast<std::size_t>(rank)) =
        refusal(shardstep_initialize(mine.get(), fill, &rank),
                rank == 1 ? SHARDSTEP_OTHER_ERROR : SHARDSTEP_COMMUNICATION_ERROR);

    std::array<int, 2> all{};
    ok(shardstep_ranks_all_gather(ranks, &rank, sizeof rank, all.data()));
    if (rank == 1) {
      gathered = all;
      ok(shardstep_ranks_abort(ranks, "no more data"));
    } else {
      of_abort = refusal(shardstep_ranks_all_gather(ranks, &rank, sizeof rank, all.data()),
                         SHARDSTEP_COMMUNICATION_ERROR);
    }
  });
  CHECK_THAT(of_fill[0], contains("fill returned 9"));
  CHECK_THAT(of_fill[1], contains("fill returned 9"));
  CHECK(gathered == std::array{0, 1});
  CHECK_THAT(of_abort, contains("no more data"));
  CHECK(shardstep_rank(nullptr) == -1);
}

}  // namespace test::c
