#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <iterator>
#include <memory>
#include <string>
#include <vector>

#include <shardstep/io.hpp>

#include "interop/libtorch_runs.hpp"
#include "support/scratch_folder.hpp"
#include "support/standard_error.hpp"

namespace {

namespace ss = shardstep;

test::model_ptr make_transformer() { return std::make_shared<test::transformer>(); }
test::model_ptr make_medley() { return std::make_shared<test::medley>(); }

const test::outcome& unsharded_transformer() {
  static const test::outcome found = test::train_unsharded(make_transformer(), {});
  return found;
}

}  // namespace

TEST_CASE("a transformer with tied embeddings trains as under libtorch's AdamW") {
  test::job job{.stage = GENERATE(0, 1, 2, 3)};
  CAPTURE(job.stage);
  SECTION("with poison, copying, at every prefetch size") {
    // Nothing, one layer, two, and all.
    job.options.prefetch_bytes = GENERATE(0U, 12'000U, 24'000U, 1'000'000U);
    job.options.share_memory = false;
  }
  SECTION("with poison, in place") {}
  SECTION("on reused buffers") {
    job.options.poison_released = false;
    job.options.share_memory = false;
  }
  SECTION("with the default options, where its small units are resident") {
    job.options = {.max_grad_norm = 1.0};
  }
  const test::outcome& theirs = unsharded_transformer();
  REQUIRE(theirs.losses.back() < 0.8 * theirs.losses.front());
  test::check_alike(test::train_sharded(make_transformer, job), theirs);
}

TEST_CASE("micro-batches add up, on one rank or on three") {
  test::job job{.stage = GENERATE(0, 1, 2, 3), .ranks = GENERATE(1, 3), .steps = 5};
  job.options.max_micro_batches = 2;
  CAPTURE(job.stage, job.ranks);
  test::check_alike(test::train_sharded(make_transformer, job),
                    test::train_unsharded(make_transformer(), job));
}

TEST_CASE("frozen, unused, repeated and recomputed blocks train as under libtorch's AdamW") {
  test::job job{.stage = GENERATE(0, 1, 2, 3), .steps = 10};
  job.options.share_memory = GENERATE(false, true);
  job.options.poison_released = GENERATE(false, true);
  CAPTURE(job.stage, job.options.share_memory, job.options.poison_released);
  const auto make = [&] {
    auto model = std::make_shared<test::medley>();
    model->table->options.sparse(true);
    model->calls_both_experts = job.stage == 3 || job.options.poison_released;
    return model;
  };
  static const test::outcome theirs = test::train_unsharded(make_medley(), job);
  test::check_alike(test::train_sharded(make, job), theirs);
}

TEST_CASE("16-bit precisions follow fp32, with the same bits at every stage") {
  test::job job{.steps = 10,
                .precision = GENERATE(ss::precision_id::mixed_bf16, ss::precision_id::mixed_fp16)};
  job.options.loss_scale = ss::loss_scaling{.initial = 1024};
  const test::outcome exact = test::train_unsharded(make_transformer(), job);
  const test::outcome sharded = test::train_sharded(make_transformer, job);
  CHECK(test::largest_difference(sharded.losses, exact.losses) < 0.03);
  CHECK_THAT(sharded.gradient_norms[0], test::WithinRel(exact.gradient_norms[0], 0.02));
  for (job.stage = 0; job.stage < 3; ++job.stage) {
    const test::outcome other = test::train_sharded(make_transformer, job);
    CHECK(other.losses == sharded.losses);
    CHECK(test::differences(other.weights, sharded.weights) == 0);
  }
}

TEST_CASE("an overflow in fp16 skips the step, and the masters keep every bit of an fp32 model") {
  test::job job{.precision = ss::precision_id::mixed_fp16};
  job.options.loss_scale = ss::loss_scaling{.initial = 0x1p30};
  const auto model = std::make_shared<test::transformer>();
  const at::Tensor before = model->positions.detach().clone();
  ss::single_rank alone;
  test::sharded optimizer = test::wrap(model, job, alone);
  CHECK(model->positions.scalar_type() == at::kHalf);
  optimizer.backward(ss::forward(model, 1, 0));
  CHECK(optimizer.step().skipped);
  CHECK(optimizer.read("positions").equal(before));
}

TEST_CASE("a model that is built without its layers' weights trains the same") {
  const auto make = [] {
    auto model = std::make_shared<test::transformer>(/*has_layer_weights=*/false);
    model->division.initialize = test::fill_by_name;
    return model;
  };
  for (const at::Tensor& parameter : make()->layers->parameters()) {
    CHECK(parameter.numel() > 0);
    CHECK(parameter.storage().nbytes() == 0);
  }
  test::check_alike(test::train_sharded(make, {}), unsharded_transformer());
}

TEST_CASE("a model without weights waits for a file that has them") {
  const test::scratch_folder folder;
  const std::string file = folder.path() + "/model.safetensors";
  ss::single_rank alone;
  const test::model_ptr whole = make_transformer();
  test::sharded source = test::wrap(whole, {}, alone);
  ss::export_weights(source, file);

  const auto model = std::make_shared<test::transformer>(/*has_layer_weights=*/false);
  test::sharded optimizer = test::wrap(model, {}, alone);
  CHECK_THAT(test::refusal([&] { test::evaluate(model); }),
             test::contains("'layers.0.norm.weight' was built without weights and has none yet"));
  ss::load_weights(optimizer, file);
  CHECK(test::evaluate(model) == test::evaluate(whole));
}

TEST_CASE("a checkpoint resumes at another stage with the same bits, and with rank 0's buffers") {
  test::job job{.steps = 6,
                .precision = GENERATE(ss::precision_id::fp32, ss::precision_id::mixed_bf16)};
  const test::scratch_folder folder;
  const auto make = [&] {
    const test::model_ptr model = make_medley();
    model->to(job.precision == ss::precision_id::fp32 ? at::kFloat : at::kBFloat16);
    if (job.precision == ss::precision_id::fp32) {
      const at::Tensor count = model->named_buffers()["stem.1.num_batches_tracked"];
      count.set_data(count.to(at::kLong));
    }
    return model;
  };
  const auto copies_of = [](test::tensors originals) {
    for (at::Tensor& each : originals) {
      each = each.clone();
    }
    return originals;
  };
  test::tensors saved;
  std::vector<test::tensors> loaded(2);
  std::vector<test::outcome> unbroken(2);
  std::vector<test::outcome> resumed(2);
  ss::run_ranks(2, [&](ss::thread_communicator& ranks) {
    const auto rank = static_cast<std::size_t>(ranks.rank());
    test::job first_half = job;
    first_half.steps = 3;
    const test::model_ptr model = make();
    test::sharded optimizer = test::wrap(model, job, ranks);
    test::train_on(optimizer, model, first_half, ranks);
    const auto path = ss::save_checkpoint(optimizer, folder.path());
    if (rank == 0) {
      saved = copies_of(model->buffers());
    }
    unbroken[rank] = test::train_on(optimizer, model, job, ranks);

    test::job at_stage_1 = job;
    at_stage_1.stage = 1;
    const test::model_ptr later = ss::without_weights(make());
    test::sharded successor = test::wrap(later, at_stage_1, ranks);
    ss::load_checkpoint(successor, path);
    loaded[rank] = copies_of(later->buffers());
    resumed[rank] = test::train_on(successor, later, job, ranks);
  });
  REQUIRE(saved.size() == 3);
  CHECK(saved.back().item<int>() == 3);
  CHECK(test::differences(loaded[0], saved) == 0);
  CHECK(test::differences(loaded[1], saved) == 0);
  CHECK(resumed[0].losses == unbroken[0].losses);
  CHECK(test::differences(resumed[0].weights, unbroken[0].weights) == 0);
}

TEST_CASE(
    "a buffer is saved exactly, even in 16 bits and with frozen_once, or the caller is told") {
  const test::model_ptr model = make_medley();
  ss::single_rank alone;
  const test::job in_bf16{.precision = ss::precision_id::mixed_bf16};
  const at::Tensor mean = model->named_buffers()["stem.1.running_mean"];
  mean.set_data(mean.to(at::kDouble));
  CHECK_THAT(test::refusal([&] { test::wrap(model, in_bf16, alone); }),
             test::contains("the buffer 'stem.1.running_mean' has the dtype Double"));

  model->division.unsaved_buffers = {"stem.*.running_mean"};
  test::sharded optimizer = test::wrap(model, in_bf16, alone);
  CHECK(optimizer->layout().tensors().size() == model->parameters().size() + 2);
  const test::scratch_folder folder;
  const auto save = [&] { ss::save_checkpoint(optimizer, folder.path(), {.frozen_once = true}); };
  const at::Tensor count = model->named_buffers()["stem.1.num_batches_tracked"];
  const at::Tensor variance = model->named_buffers()["stem.1.running_var"];
  count.fill_((1 << 24) + 1);
  CHECK_THAT(test::standard_error_of(save),
             test::contains("num_batches_tracked' has integers that are saved rounded"));
  count.fill_(257);
  variance.fill_(1.001F);
  CHECK(test::standard_error_of(save).empty());
  // Two checkpoints, and one folder of frozen weights although the buffers have changed.
  CHECK(std::distance(std::filesystem::directory_iterator(folder.path()), {}) == 3);

  ss::export_weights<ss::bf16>(optimizer, folder.path() + "/half");
  for (const std::string& path :
       {folder.path() + "/half", ss::list_checkpoints(folder.path()).at(0).string()}) {
    count.zero_();
    variance.zero_();
    ss::load_weights(optimizer, path);
    CHECK(count.item<std::int64_t>() == 257);
    CHECK(variance.eq(1.001F).all().item<bool>());
  }
}

TEST_CASE("a frozen module is called in turn with a trained one, and stays as it was") {
  const test::job job{.stage = GENERATE(1, 3), .steps = 3};
  const double expected = test::evaluate(make_transformer());
  std::array<std::vector<double>, 2> seen;
  std::array<test::outcome, 2> trained;
  ss::run_ranks(2, [&](ss::thread_communicator& ranks) {
    const auto rank = static_cast<std::size_t>(ranks.rank());
    const test::model_ptr student = make_transformer();
    const test::model_ptr teacher = make_transformer();
    test::sharded optimizer = test::wrap(student, job, ranks);
    const ss::frozen_module frozen(teacher, teacher->division, at::kFloat,
                                   ss::zero_stage{job.stage}, ranks, job.options);
    for (test::job so_far = job; optimizer->step_count() < job.steps;) {
      seen.at(rank).push_back(ss::forward(teacher, 1000, 0).item<double>());
      so_far.steps = static_cast<int>(optimizer->step_count()) + 1;
      trained.at(rank) = test::train_on(optimizer, student, so_far, ranks);
    }
  });
  for (const double loss : seen[1]) {
    CHECK_THAT(loss, test::WithinAbs(expected, 1e-6));
  }
  CHECK(test::differences(trained[0].weights, test::train_sharded(make_transformer, job).weights) ==
        0);
}

TEST_CASE("a frozen module keeps chosen parameters in fp32, and passes no gradient") {
  const auto layer = std::make_shared<torch::nn::LinearImpl>(4, 4);
  const at::Tensor bias = layer->bias.detach().clone();
  const at::Tensor weight = layer->weight.detach().to(at::kBFloat16);
  ss::single_rank alone;
  ss::module_options division{.outer = {"*"}};
  division.describe = [](ss::tensor_spec& spec) { spec.keep_fp32 = spec.name == "bias"; };
  const ss::frozen_module frozen(layer, division, at::kBFloat16, ss::zero<3>{}, alone);
  CHECK(ss::with_weights(layer,
                         [&] { return layer->bias.equal(bias) && layer->weight.equal(weight); }));
  const at::Tensor input = torch::ones({4}).requires_grad_();
  CHECK_THAT(test::refusal([&] { ss::with_weights(layer, [&] { return input * layer->bias; }); }),
             test::contains("a gradient cannot pass through a frozen_module"));
}

TEST_CASE("evaluation, with gradients or without, leaves training as it was") {
  const test::job job{.stage = GENERATE(1, 3), .ranks = 1, .steps = 2};
  ss::single_rank alone;
  const test::model_ptr model = make_transformer();
  test::sharded optimizer = test::wrap(model, job, alone);
  const double expected = test::evaluate(make_transformer());
  {
    const c10::InferenceMode inference;
    CHECK_THAT(test::evaluate(model), test::WithinAbs(expected, 1e-6));
  }
  CHECK_THAT(ss::forward(model, 1000, 0).item<double>(), test::WithinAbs(expected, 1e-6));
  test::check_alike(test::train_on(optimizer, model, job, alone),
                    test::train_unsharded(make_transformer(), job));
}

TEST_CASE("a tied embedding's gradient from the head is freed before the layers' are made") {
  ss::single_rank alone;
  const auto model = std::make_shared<test::transformer>();
  test::sharded optimizer = test::wrap(model, {}, alone);
  double norm_so_far = 0;
  model->layer(3).down->weight.register_hook([&](const at::Tensor& /*gradient*/) {
    norm_so_far = model->tokens->weight.grad().norm().item<double>();
  });
  optimizer.backward(ss::forward(model, 1, 0));
  CHECK(norm_so_far > 0);
  CHECK_FALSE(model->tokens->weight.grad().defined());
}

TEST_CASE("the manual's snippets") {
  const test::scratch_folder scratch;
  const std::string& folder = scratch.path();
  const auto model = std::make_shared<test::transformer>(/*has_layer_weights=*/false);
  ss::single_rank ranks;

  ss::module_options options{.blocks = {"layers.*"}, .outer = {"tokens", "positions", "norm"}};
  options.describe = [](ss::tensor_spec& spec) {
    spec.decay_factor = spec.name.ends_with("bias") ? 0 : 1;
  };

  options.initialize = [](const std::string& name, torch::Tensor& values) {
    if (values.dim() == 2) {
      values.normal_(0, 0.02);
    } else if (name.ends_with("norm.weight")) {
      values.fill_(1);
    }
  };

  using zero3 = ss::sharded_optimizer<ss::adamw, ss::precision::mixed_bf16, ss::zero<3>>;
  ss::sharded_module<zero3> optimizer(model, options, ss::adamw{.lr = 1e-3}, ranks,
                                      ss::zero_options{.max_grad_norm = 1.0, .skip_unused = true});
  optimizer.backward(ss::forward(model, 1, 0));
  optimizer.step();

  optimizer->set_lr(5e-4);
  ss::save_checkpoint(optimizer, folder);
  ss::export_weights<ss::bf16>(optimizer, folder + "/model.safetensors");

  CHECK(optimizer->layout().tensor(optimizer->layout().find_tensor("norm.bias")).decay_factor == 0);
  CHECK_THAT(optimizer.read("layers.2.up.weight").std().item<double>(), test::WithinRel(0.02, 0.2));
  const auto loaded = ss::load_latest_checkpoint(optimizer, folder);
  CHECK((loaded && loaded->step == 1));
}
