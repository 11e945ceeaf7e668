#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>

#include "interop/libtorch_runs.hpp"

namespace ss = shardstep;

TEST_CASE("a module that cannot be divided as asked is refused by name, and stays as it was") {
  ss::single_rank alone;
  const auto model = std::make_shared<test::transformer>();
  std::string expected;
  SECTION("a parameter in no block") {
    model->division.outer = {"tokens", "norm"};
    expected = "the parameter 'positions' is in no block";
  }
  SECTION("a block inside another") {
    model->division.blocks = {"layers.*", "layers.1.up"};
    expected = "the parameter 'layers.1.up.weight' is in two blocks, 'layers.1' and 'layers.1.up'";
  }
  SECTION("a block's parameter in outer") {
    model->division.outer.emplace_back("layers.2.up.bias");
    expected = "the parameter 'layers.2.up.bias' is in two blocks, '(outer)' and 'layers.2'";
  }
  SECTION("a parameter that two blocks share") {
    model->layer(3).register_parameter("shared", model->layer(0).up->weight);
    expected = "the parameter 'layers.3.shared' is in two blocks, 'layers.0' and 'layers.3'";
  }
  SECTION("a tie by memory") {
    model->layer(1).up->weight.set_data(model->layer(0).up->weight);
    expected = "'layers.0.up.weight' and 'layers.1.up.weight' are two tensors over the same memory";
  }
  SECTION("a misspelt block") {
    model->division.blocks = {"layer.*"};
    expected = "'layer.*' in blocks is no submodule";
  }
  SECTION("a misspelt outer name") {
    model->division.outer.emplace_back("token");
    expected = "'token' in outer covers no parameter";
  }
  SECTION("another dtype") {
    model->to(at::kDouble);
    expected = "the parameter 'positions' has the dtype Double";
  }
  const double before = test::evaluate(model);
  const void* memory = model->positions.data_ptr();
  CHECK_THAT(test::refusal([&] { test::wrap(model, {}, alone); }), test::contains(expected));
  CHECK(model->positions.data_ptr() == memory);
  CHECK(test::evaluate(model) == before);
}

TEST_CASE("a parameter under two names is one tensor") {
  ss::single_rank alone;
  const auto model = std::make_shared<test::transformer>();
  const std::size_t distinct = model->parameters().size();
  model->norm->register_parameter("head", model->tokens->weight);
  const at::Tensor before = model->tokens->weight.detach().clone();
  test::sharded optimizer(model, model->division, [&](const ss::layout& layout) {
    return ss::any_optimizer<>(layout, ss::adamw{}, ss::precision_id::fp32, ss::zero<3>{}, alone);
  });
  CHECK(optimizer->layout().tensors().size() == distinct);
  CHECK(optimizer.read("tokens.weight").equal(before));
  CHECK(optimizer.read("norm.head").equal(before));
}

TEST_CASE("a buffer is not read from the optimizer, whose copy is as old as the last save") {
  ss::single_rank alone;
  test::sharded optimizer = test::wrap(std::make_shared<test::medley>(), {}, alone);
  CHECK_THAT(test::refusal([&] { static_cast<void>(optimizer.read("stem.1.running_mean")); }),
             test::contains("no parameter 'stem.1.running_mean'"));
}

TEST_CASE("ranks whose modules differ all start from rank 0's") {
  test::job job{.stage = GENERATE(0, 3), .steps = 2};
  job.options.replicas = GENERATE(1, 2);
  test::outcome found;
  ss::run_ranks(job.ranks, [&](ss::thread_communicator& ranks) {
    const auto model = std::make_shared<test::transformer>();
    for (const at::Tensor& parameter : model->parameters()) {
      parameter.detach().add_(ranks.rank());
    }
    test::sharded optimizer = test::wrap(model, job, ranks);
    if (test::outcome own = test::train_on(optimizer, model, job, ranks); ranks.rank() == 1) {
      found = std::move(own);
    }
  });
  test::check_alike(found, test::train_unsharded(std::make_shared<test::transformer>(), job));
}

TEST_CASE("parameters that were cut from one tensor train as any others") {
  ss::single_rank alone;
  const test::job job{.ranks = 1, .steps = 2};
  const auto model = std::make_shared<test::transformer>();
  // Slices of one tensor would share its version counter in the same way.
  model->norm->bias.unsafeGetTensorImpl()->set_version_counter(
      model->norm->weight.unsafeGetTensorImpl()->version_counter());
  test::sharded optimizer = test::wrap(model, job, alone);
  test::check_alike(test::train_on(optimizer, model, job, alone),
                    test::train_unsharded(std::make_shared<test::transformer>(), job));
}

TEST_CASE("a mistake in the loop is named, and training goes on as if it had not been made") {
  ss::single_rank alone;
  const test::job job{.ranks = 1, .steps = 2};
  const auto model = std::make_shared<test::transformer>();
  test::sharded optimizer = test::wrap(model, job, alone);
  const at::Tensor x = torch::ones({1, 2, test::width});
  const auto loss = [&] { return ss::forward(model, 1, 0); };
  const auto refuses = [](const std::function<void()>& call, const std::string& message) {
    CHECK_THAT(test::refusal<std::exception>(call), test::contains(message));
  };

  SECTION("weights outside their call") {
    refuses([&] { model->forward(1, 0); },
            "'tokens.weight' was used outside the call of the model");
    refuses([&] { model->layer(1).forward(x); }, "outside the call of its block 'layers.1'");
    const at::Tensor view =
        ss::with_weights(&model->layer(2), [&] { return model->layer(2).up->weight.t(); });
    refuses([&] { static_cast<void>(view.sum()); }, "'layers.2.up.weight' was used outside");
  }
  SECTION("libtorch's own backward pass") {
    refuses([&] { loss().backward(); }, "call backward(loss) on the sharded_module");
    refuses([&] { ss::forward(&model->layer(0), x).sum().backward(); },
            "reached the block 'layers.0'");
    model->positions.mutable_grad() = torch::ones(model->positions.sizes());
    refuses([&] { optimizer.step(); }, "'positions' has a gradient from a backward pass of");
    model->zero_grad();
  }
  SECTION("a loss that is none") {
    refuses([&] { optimizer.backward(loss().expand({2})); }, "a tensor of one element");
    refuses([&] { optimizer.backward(loss().detach()); }, "the loss has no gradient function");
  }
  SECTION("a call inside another") {
    refuses([&] { ss::with_weights(&model->layer(0), [&] { ss::forward(&model->layer(1), x); }); },
            "'layers.1' was called inside the call of 'layers.0'");
    refuses([&] { ss::with_weights(model, [&] { optimizer.step(); }); }, "step was called inside");
  }
  SECTION("a forward pass that throws") {
    refuses([&] { ss::forward(&model->layer(0), torch::ones({3})); }, "normalized_shape");
  }
  SECTION("a backward pass that throws") {
    const unsigned hook = model->layer(1).up->weight.register_hook(
        [](const at::Tensor& /*gradient*/) { throw std::runtime_error("no luck"); });
    refuses([&] { optimizer.backward(loss()); }, "no luck");
    refuses([&] { optimizer.step(); }, "call discard_gradients before step");
    model->layer(1).up->weight.remove_hook(hook);
    optimizer.discard_gradients();
  }
  SECTION("a loss from before the last backward pass") {
    const at::Tensor old = loss();
    optimizer.backward(loss());
    refuses([&] { optimizer.backward(loss()); }, "max_micro_batches is 1");
    optimizer.discard_gradients();
    refuses([&] { optimizer.backward(old); }, "'layers.3' from before the last backward pass");
    optimizer.discard_gradients();
  }
  SECTION("a change in place") {
    ss::with_weights(model, [&] { model->positions.detach().zero_(); });
    refuses([&] { optimizer.backward(loss()); }, "'positions' was changed in place");
  }
  SECTION("a second wrapper") {
    refuses([&] { test::wrap(model, job, alone); }, "is in a sharded_module already");
    const auto other = std::make_shared<test::transformer>();
    other->norm->register_parameter("shared", model->positions);
    refuses([&] { test::wrap(other, job, alone); }, "'norm.shared' is in a sharded_module already");
  }
  test::check_alike(test::train_on(optimizer, model, job, alone),
                    test::train_unsharded(std::make_shared<test::transformer>(), job));
}

TEST_CASE("a parameter that leaves the optimizer's care is named") {
  ss::single_rank alone;
  const auto model = std::make_shared<test::transformer>();
  model->norm->bias.set_requires_grad(false);
  std::optional optimizer = test::wrap(model, {.stage = 1, .options = {}}, alone);
  const auto refusal = [&] {
    return test::refusal<std::exception>([&] { optimizer->backward(ss::forward(model, 1, 0)); });
  };
  SECTION("by thawing") {
    model->norm->bias.set_requires_grad(true);
    CHECK_THAT(refusal(), test::contains("'norm.bias' was thawed after the model was wrapped"));
  }
  SECTION("by freezing") {
    model->positions.set_requires_grad(false);
    CHECK_THAT(refusal(), test::contains("'positions' was frozen after the model was wrapped"));
  }
  SECTION("by set_data") {
    model->positions.set_data(model->positions.detach().clone());
    CHECK_THAT(refusal(), test::contains("'positions' was given other memory"));
  }
  SECTION("by outliving it") {
    optimizer.reset();
    CHECK_THAT(test::refusal<c10::Error>([&] { static_cast<void>(model->positions.sum()); }),
               test::contains("'positions' has outlived its sharded_module"));
  }
}
