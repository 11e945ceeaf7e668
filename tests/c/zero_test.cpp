// ZeRO through the C API, against the C++ one.

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <limits>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include <shardstep/io.hpp>

#include "c/job.hpp"
#include "muon/compiled.hpp"
#include "support/catch.hpp"
#include "support/scratch_folder.hpp"

namespace test::c {
namespace {

namespace ss = shardstep;

/// What `trainer` does, on the engine of any C++ optimizer.
record train_in_cpp(ss::detail::engine& engine, shardstep_precision precision, int rank) {
  const ss::layout& model = engine.split().layout();
  const auto fill = [](ss::tensor_id tensor, std::size_t first, std::span<float> values) {
    for (float& value : values) {
      value = first_weight(ss::index_of(tensor), first++);
    }
  };
  engine.initialize(fill);
  record all;
  for (int step = 1; step <= job::steps; ++step) {
    for (const ss::unit_id unit : model.units()) {
      const auto weights = engine.gather(unit);
      const auto gradients = engine.open_gradients(unit, ss::gradient_start::zero);
      for (std::size_t i = 0; const ss::tensor_id id : model.unit(unit).tensors) {
        if (const ss::tensor_spec& spec = model.tensor(id); !spec.frozen) {
          const std::size_t bytes = spec.size() * engine.formats().bytes.weight;
          const auto gradient = gradient_of(precision, {weights->tensors[i], bytes}, step, rank,
                                            engine.control().scaler.scale());
          std::memcpy(gradients->tensors[i], gradient.data(), bytes);
          gradients->unused[i] = is_unused(ss::index_of(id), step);
        }
        ++i;
      }
      engine.reduce(*gradients);
    }
    engine.rules().set_lr(0.01 / step);
    const ss::step_report report = engine.step({.grad_scale = 0.5, .report_norms = true});
    all.insert(all.end(), {static_cast<double>(report.step), report.grad_norm, report.clip_factor,
                           report.loss_scale, report.norms[3].gradient, report.norms[3].weights});
  }
  for (const ss::tensor_id id : model.tensors()) {
    const ss::tensor_spec& spec = model.tensor(id);
    all.push_back(static_cast<double>(engine.step_count(id)));
    std::vector<float> values(spec.size());
    engine.read(id, 0, values);
    all.insert(all.end(), values.begin(), values.end());
    if (!spec.frozen && engine.rules()[spec.group].bytes.state_count > 0) {
      engine.read_state(0, id, 0, values);
      all.insert(all.end(), values.begin(), values.end());
    }
  }
  return all;
}

/// `make(ranks)` gives an optimizer.
template <class Make>
record record_in_cpp(shardstep_precision precision, int ranks, Make make) {
  record first;
  ss::run_ranks(ranks, [&](ss::thread_communicator& mine) {
    auto optimizer = make(mine);
    record made = train_in_cpp(engine_of(optimizer), precision, mine.rank());
    if (mine.rank() == 0) {
      first = std::move(made);
    }
  });
  return first;
}

record record_in_cpp(const job& run, const ss::any_rule& rule, int ranks,
                     const ss::zero_options& options = {}) {
  return record_in_cpp(run.precision, ranks, [&](ss::communicator_ref mine) {
    return ss::any_optimizer<>(model_with(1), rule, static_cast<ss::precision_id>(run.precision),
                               ss::zero_stage{run.stage}, mine, options);
  });
}

/// Its units are too small to be sharded otherwise.
job sharded(int stage) {
  job run{.stage = stage};
  run.options.largest_resident_unit = 0;
  return run;
}

std::vector<float> weights_of(shardstep_optimizer* optimizer, std::size_t tensor) {
  std::vector<float> values(model_with(1).tensor(ss::tensor_id{tensor}).size());
  ok(shardstep_read(optimizer, tensor, 0, values.data(), values.size()));
  return values;
}

}  // namespace

TEST_CASE("every stage and precision has the bits of the C++ optimizer") {
  job run = sharded(GENERATE(0, 1, 2, 3));
  run.precision = GENERATE(range<int>(SHARDSTEP_FP32, SHARDSTEP_COMPACT + 1));
  CAPTURE(run.stage, run.precision);
  shardstep_loss_scaling scaling = shardstep_default_loss_scaling();
  scaling.initial = 8;
  scaling.window = 1;
  run.options.loss_scale = &scaling;
  run.options.max_grad_norm = 0.1;
  run.options.rounding_seed = 7;
  run.options.skip_unused = true;
  const ss::zero_options options{.max_grad_norm = 0.1,
                                 .loss_scale = ss::loss_scaling{.initial = 8, .window = 1},
                                 .rounding_seed = 7,
                                 .skip_unused = true};
  CHECK((run_on_threads(run, 3) == record_in_cpp(run, ss::adamw{}, 3, options)));
}

TEST_CASE("so has every rule, and groups of them") {
  job run = sharded(3);
  for (const auto& [kind, rule] : {std::pair<int, ss::any_rule>{SHARDSTEP_ADAM, ss::adam{}},
                                   {SHARDSTEP_LION, ss::lion{}},
                                   {SHARDSTEP_ADAGRAD, ss::adagrad{}}}) {
    CAPTURE(kind);
    run.rules = {shardstep_default_rule(kind)};
    CHECK((run_on_threads(run, 2) == record_in_cpp(run, rule, 2)));
  }
  run.rules = {shardstep_default_rule(SHARDSTEP_MUON), shardstep_default_rule(SHARDSTEP_SGD),
               shardstep_default_rule(SHARDSTEP_LAMB),
               shardstep_default_rule(SHARDSTEP_MOMENTUM_SGD)};
  run.rules[2].lr = 0.004;
  using groups = ss::rule_groups<ss::muon, ss::sgd, ss::lamb, ss::momentum_sgd>;
  const record expected = record_in_cpp(run.precision, 2, [](ss::communicator_ref mine) {
    return ss::sharded_optimizer<groups, ss::precision::mixed_bf16, ss::zero<3>>(
        model_with(4), {ss::muon{}, ss::sgd{}, ss::lamb{.lr = 0.004}, ss::momentum_sgd{}}, mine);
  });
  CHECK((run_on_threads(run, 2) == expected));
}

TEST_CASE("so have the caller's buffers, and states in files") {
  job run = sharded(1);
  run.precision = GENERATE(values<int>({SHARDSTEP_FP32, SHARDSTEP_MIXED_FP16}));
  const record expected = record_in_cpp(run, ss::adamw{}, 2);
  for (const lending lent : {lending::flat, lending::list}) {
    run.lent = lent;
    CHECK((run_on_threads(run, 2) == expected));
  }
  const scratch_folder folder;
  run.options.offload_states = SHARDSTEP_ON_DISK;
  run.options.offload_folder = folder.path().c_str();
  CHECK((run_on_threads(run, 2) == expected));
}

TEST_CASE("two flat arrays are updated in place, from what they hold") {
  std::vector<float> weights{1, 2, 3};
  std::vector<float> gradients{4, -8, 0};
  shardstep_rule rule = shardstep_default_rule(SHARDSTEP_SGD);
  rule.lr = 0.25;
  shardstep_optimizer* made = nullptr;
  // The optimizer outlives the handle of its ranks.
  ok(shardstep_optimizer_create_flat(weights.data(), gradients.data(), 3, &rule, SHARDSTEP_FP32, 1,
                                     one_rank().get(), nullptr, &made));
  const handle<shardstep_optimizer> optimizer(made, shardstep_optimizer_destroy);
  ok(shardstep_optimizer_step(made, nullptr, nullptr));
  CHECK(weights == std::vector<float>{0, 4, 3});

  rule.weight_decay = 1;
  ok(shardstep_set_group_rule(made, 0, &rule));
  ok(shardstep_set_group_lr(made, 0, 0.5));
  double lr = 0;
  ok(shardstep_group_lr(made, 0, &lr));
  CHECK(lr == 0.5);
  weights[0] = 8;
  ok(shardstep_adopt_weights(made));
  const float last = 6;
  ok(shardstep_write(made, 0, 2, &last, 1));
  gradients = {0, 0, 2};
  ok(shardstep_optimizer_step(made, nullptr, nullptr));
  CHECK(weights == std::vector<float>{4, 2, 2});

  gradients[1] = std::numeric_limits<float>::infinity();
  const shardstep_report* report = nullptr;
  ok(shardstep_optimizer_step(made, nullptr, &report));
  CHECK(report->skipped);
  CHECK(report->non_finite_tensor == std::string{"weights"});
  CHECK(report->norms == nullptr);
  CHECK(weights == std::vector<float>{4, 2, 2});
  std::int64_t steps = 0;
  ok(shardstep_step_count(made, &steps));
  CHECK(steps == 2);
}

TEST_CASE("the EMA is swapped in and out, and gradients are discarded") {
  job run;
  run.options.ema_decay = 0.5;
  trainer alone(run, one_rank().get());
  alone.train(1);
  const std::vector<float> first = weights_of(alone.get(), 1);
  std::array<void*, 2> open{};
  ok(shardstep_open_gradients(alone.get(), 0, true, open.data(), open.size()));
  ok(shardstep_discard_gradients(alone.get()));
  alone.train(2);
  const std::vector<float> second = weights_of(alone.get(), 1);
  ok(shardstep_swap_in_ema(alone.get()));
  const std::vector<float> average = weights_of(alone.get(), 1);
  for (std::size_t i = 0; i < first.size(); ++i) {
    CHECK_THAT(average[i], WithinAbs((first[i] + second[i]) / 2.0, 2e-7));
  }
  ok(shardstep_swap_out_ema(alone.get()));
  CHECK(weights_of(alone.get(), 1) == second);
}

TEST_CASE("the plan is that of C++, and what the optimizer holds") {
  const auto as_cpp = [](const shardstep_plan& plan) {
    const auto use = [](shardstep_memory_use of) {
      return ss::memory_use{of.weights, of.gradients, of.states, of.buffers};
    };
    return ss::memory_plan{use(plan.device), use(plan.host), use(plan.pinned), use(plan.disk),
                           plan.shared};
  };
  const auto planned = [&](const job& run, int flags) {
    shardstep_plan plan = shardstep_default_plan();
    ok(shardstep_plan_memory(layout_of(model_with(run.rules.size())).get(), run.rules.data(),
                             run.rules.size(), run.precision, run.stage, 2, flags, &run.options,
                             &plan));
    return as_cpp(plan);
  };
  job run = sharded(3);
  ss::job_shape shape{.stage = ss::zero_stage{3}, .ranks = 2, .on_gpu = true};
  shape.options.buckets.largest_resident_unit = 0;
  // Each option changes the plan, and in the same way.
  ss::memory_plan last;
  const auto check = [&](auto& in_c, auto& in_cpp, auto value) {
    in_c = static_cast<std::remove_reference_t<decltype(in_c)>>(value);
    in_cpp = value;
    CAPTURE(value);
    const ss::memory_plan plan = planned(run, SHARDSTEP_PLAN_GPU);
    CHECK((plan == ss::plan_memory(model_with(1), shape)));
    CHECK((plan != std::exchange(last, plan)));
  };
  shardstep_options& c = run.options;
  ss::zero_options& cpp = shape.options;
  check(c.max_micro_batches, cpp.max_micro_batches, 2);
  check(c.ema_decay, cpp.ema_decay, 0.0);
  check(c.offload_states, cpp.offload.states, ss::tier::disk);
  check(c.offload_weights, cpp.offload.weights, ss::tier::disk);
  check(c.offload_gradients, cpp.offload.gradients, ss::tier::disk);
  check(c.replicas, cpp.replicas, 2);

  run = sharded(2);
  run.rules = {shardstep_default_rule(SHARDSTEP_MUON), shardstep_default_rule(SHARDSTEP_SGD)};
  run.precision = SHARDSTEP_COMPACT;
  shardstep_plan held = shardstep_default_plan();
  on_threads(2, [&](shardstep_ranks* ranks) {
    if (const trainer mine(run, ranks); shardstep_rank(ranks) == 1) {
      ok(shardstep_memory(mine.get(), &held));
    }
  });
  CHECK((planned(run, SHARDSTEP_PLAN_ONE_HOST) == as_cpp(held)));
}

TEST_CASE("a checkpoint resumes on other ranks, in C and in C++") {
  const scratch_folder folder;
  const char* const where = folder.path().c_str();
  const auto ranks = one_rank();
  const trainer resumed(job{.lent = lending::flat}, ranks.get());
  const shardstep_checkpoint none{};
  const shardstep_checkpoint* loaded = &none;
  ok(shardstep_load_latest_checkpoint(resumed.get(), where, &loaded));
  CHECK(loaded == nullptr);

  record saved;
  std::string path;
  on_threads(2, [&](shardstep_ranks* mine) {
    trainer run(sharded(3), mine);
    const shardstep_entry position{"position", "12"};
    const shardstep_save_options saving{sizeof saving, 1, &position, 1, 1, 1};
    const char* made = nullptr;
    for (int step = 1; step <= 2; ++step) {
      run.train(step);
      ok(shardstep_save_checkpoint(run.get(), where, &saving, &made));
    }
    ok(shardstep_finish_saving(run.get()));
    if (const record all = run.tensors(); shardstep_rank(mine) == 0) {
      saved = all;
      path = made;
    }
  });
  CHECK(ss::list_checkpoints(where) == std::vector<std::filesystem::path>{path});
  CHECK(std::distance(std::filesystem::directory_iterator(where), {}) ==
        2);  // With the frozen one.

  ok(shardstep_load_latest_checkpoint(resumed.get(), where, &loaded));
  REQUIRE(loaded != nullptr);
  CHECK(loaded->path == path);
  CHECK(loaded->step == 2);
  REQUIRE(loaded->metadata_count == 1);
  CHECK(loaded->metadata->key + std::string{"="} + loaded->metadata->value == "position=12");
  CHECK((resumed.tensors() == saved));

  job other;
  other.rules[0].beta1 = 0.5;
  const trainer warned(other, ranks.get());
  ok(shardstep_load_checkpoint(warned.get(), path.c_str(), &loaded));
  REQUIRE(loaded->warning_count == 1);
  CHECK_THAT(loaded->warnings[0], contains("beta1"));

  ss::single_rank alone;
  ss::any_optimizer<> in_cpp(model_with(1), ss::adamw{}, ss::precision_id::mixed_bf16,
                             ss::zero_stage{0}, alone);
  ss::load_checkpoint(in_cpp, path);
  std::vector<float> values(77);
  in_cpp.read(ss::tensor_id{1}, 0, values);
  CHECK(values == weights_of(resumed.get(), 1));
}

TEST_CASE("weights are exported and loaded, rounded and renamed") {
  const scratch_folder folder;
  const std::string file = folder.path() + "/model.safetensors";
  const auto ranks = one_rank();
  trainer source({}, ranks.get());
  source.train(1);
  const shardstep_rename rename = [](void* user, const char* name) {
    return name == std::string{"gain"} ? static_cast<std::string*>(user)->c_str() : name;
  };
  std::string other_name = "scale";
  shardstep_weights_options renaming = shardstep_default_weights_options();
  renaming.name_in_file = rename;
  renaming.user = &other_name;
  shardstep_weights_options lenient = shardstep_default_weights_options();
  lenient.allow_missing = true;
  ok(shardstep_export_weights(source.get(), file.c_str(), SHARDSTEP_FP16, &renaming));
  std::vector<float> rounded = weights_of(source.get(), 4);
  for (float& value : rounded) {
    value = static_cast<float>(ss::fp16{value});
  }

  const trainer target({}, ranks.get());
  const shardstep_loaded_weights* loaded = nullptr;
  ok(shardstep_load_weights(target.get(), file.c_str(), &lenient, &loaded));
  REQUIRE(loaded->missing_count == 1);
  REQUIRE(loaded->unused_count == 1);
  CHECK(loaded->missing[0] == std::string{"gain"});
  CHECK(loaded->unused[0] == other_name);
  ok(shardstep_load_weights(target.get(), file.c_str(), &renaming, nullptr));
  CHECK(weights_of(target.get(), 4) == rounded);

  shardstep_weights_options partial = shardstep_default_weights_options();
  partial.include = [](void* /*user*/, const char* name) { return name != std::string{"gain"}; };
  partial.max_file_bytes = 1;
  ok(shardstep_export_weights(source.get(), file.c_str(), SHARDSTEP_FLOAT, &partial));
  CHECK(std::filesystem::exists(file + ".index.json"));
  partial.may_be_missing = partial.include;
  CHECK_THAT(
      refusal(shardstep_load_weights(target.get(), folder.path().c_str(), &partial, nullptr)),
      contains("'gain' is only here"));
  partial.may_be_missing = [](void* /*user*/, const char* name) {
    return name == std::string{"gain"};
  };
  ok(shardstep_load_weights(target.get(), folder.path().c_str(), &partial, nullptr));
  CHECK(weights_of(target.get(), 1) == weights_of(source.get(), 1));
}

TEST_CASE("a tensor that is kept in fp32 is lent as floats") {
  const std::size_t size = 2;
  std::array specs{shardstep_default_tensor_spec("w", &size, 1),
                   shardstep_default_tensor_spec("wide", &size, 1)};
  specs[1].frozen = specs[1].keep_fp32 = true;
  shardstep_layout* layout = nullptr;
  ok(shardstep_layout_create(&layout));
  const handle<shardstep_layout> owned(layout, shardstep_layout_destroy);
  ok(shardstep_layout_add_unit(layout, "all", specs.data(), 2));
  std::vector<ss::bf16> narrow(4);
  std::vector wide{0.1F, 0.2F};
  const std::array<shardstep_buffers, 2> buffers{
      {{narrow.data(), 2, &narrow[2], 2}, {wide.data(), 2, nullptr, 0}}};
  shardstep_options options = shardstep_default_options();
  options.buffers = buffers.data();
  options.buffer_count = 2;
  const shardstep_rule rule = shardstep_default_rule(SHARDSTEP_ADAMW);
  shardstep_optimizer* optimizer = nullptr;
  ok(shardstep_optimizer_create(layout, &rule, 1, SHARDSTEP_MIXED_BF16, 1, one_rank().get(),
                                &options, &optimizer));
  std::vector<float> read(2);
  ok(shardstep_read(optimizer, 1, 0, read.data(), 2));
  shardstep_optimizer_destroy(optimizer);
  CHECK(read == std::vector{0.1F, 0.2F});
}

TEST_CASE("states and step counts are set") {
  const auto ranks = one_rank();
  const trainer run({}, ranks.get());
  const std::vector<float> written{1, 2, 3};
  std::vector<float> read(3);
  ok(shardstep_write_state(run.get(), 1, 1, 5, written.data(), 3));
  ok(shardstep_read_state(run.get(), 1, 1, 5, read.data(), 3));
  CHECK(read == written);
  ok(shardstep_set_step_count(run.get(), 9));
  ok(shardstep_set_steps_of(run.get(), 1, 4));
  std::int64_t steps = 0;
  ok(shardstep_step_count(run.get(), &steps));
  CHECK(steps == 9);
  ok(shardstep_steps_of(run.get(), 1, &steps));
  CHECK(steps == 4);
}

#if defined(SHARDSTEP_C_MPI)
TEST_CASE("MPI ranks have the bits of threads at every stage", "[.mpi]") {
  int level = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level);
  shardstep_ranks* ranks = nullptr;
  CHECK_THAT(refusal(shardstep_ranks_create_mpi(MPI_COMM_NULL, 60, &ranks)), contains("is null"));
  ok(shardstep_ranks_create_mpi(MPI_COMM_WORLD, 60, &ranks));
  const record expected = record_in_cpp(job{}, ss::adamw{}, shardstep_rank_count(ranks));
  for (int stage = 0; stage <= 3; ++stage) {
    job run = sharded(stage);
    run.lent = stage == 1 ? lending::list : lending::none;
    CHECK((trainer(run, ranks).finish() == expected));
  }
  shardstep_ranks_destroy(ranks);
  MPI_Finalize();
}
#endif

}  // namespace test::c
