#include <memory>
#include <stdexcept>
#include <string>

#include <torch/optim/adagrad.h>
#include <torch/optim/schedulers/step_lr.h>
#include <torch/optim/sgd.h>

#include "interop/libtorch_support.hpp"

namespace ss = shardstep;

TEST_CASE("AdamW follows libtorch's through groups, a scheduler and missing gradients") {
  const test::tensors ours = test::make_parameters();
  const test::tensors theirs = test::make_parameters();
  const ss::adamw second{.lr = 0.03, .beta1 = 0.8, .beta2 = 0.9, .eps = 1e-3, .weight_decay = 0.2};
  ss::torch_optimizer<ss::adamw> fused(test::two_groups(ours, ss::torch_options{second}),
                                       {.lr = 0.02}, {.threads = GENERATE(0, 1, 2)});
  torch::optim::AdamW plain(
      test::two_groups(
          theirs, torch::optim::AdamWOptions(0.03).betas({0.8, 0.9}).eps(1e-3).weight_decay(0.2)),
      torch::optim::AdamWOptions(0.02));
  torch::optim::StepLR our_schedule(fused, 5, 0.5);
  torch::optim::StepLR their_schedule(plain, 5, 0.5);

  test::tensors old_gradients;  // Kept, so that no new gradient gets an old one's address.
  for (int t = 1; t <= 20; ++t) {
    for (const test::tensors& parameters : {ours, theirs}) {
      test::set_gradients(parameters, t);
      if (t % 3 == 1) {  // Its step count falls behind that of the rest of its group.
        parameters[1].mutable_grad().reset();
      }
    }
    old_gradients.push_back(ours[0].grad());
    fused.step();
    plain.step();
    our_schedule.step();
    their_schedule.step();
    CAPTURE(t);
    REQUIRE(test::differences(ours, theirs, 3e-6) == 0);
    REQUIRE(ours[0].grad().equal(theirs[0].grad()));
  }
  CHECK(fused.param_groups()[1].options().get_lr() == 0.03 / 8);
}

TEST_CASE("Adagrad follows libtorch's, and Lion its paper") {
  const test::tensors ours = test::make_parameters();
  const test::tensors theirs = test::make_parameters();
  SECTION("Adagrad") {
    ss::torch_optimizer fused(ours, ss::adagrad{.lr = 0.1, .eps = 1e-3, .lr_decay = 0.05});
    torch::optim::Adagrad plain(theirs, torch::optim::AdagradOptions(0.1).eps(1e-3).lr_decay(0.05));
    test::train(fused, ours, 1, 5);
    test::train(plain, theirs, 1, 5);
  }
  SECTION("Lion") {
    // Powers of two make the products exact, so that no sign depends on rounding.
    ss::torch_optimizer fused(ours, ss::lion{0.125, 0.5, 0.5, 0.25});
    test::train(fused, ours, 1, 5);
    const torch::NoGradGuard no_grad;
    test::tensors m(theirs.size(), torch::zeros({}));
    for (int t = 1; t <= 5; ++t) {
      test::set_gradients(theirs, t);
      for (std::size_t i = 0; i < theirs.size(); ++i) {
        m[i] = 0.5 * m[i] + 0.5 * theirs[i].grad();
        theirs[i].sub_(0.125 * (m[i].sign() + 0.25 * theirs[i]));
      }
    }
  }
  CHECK(test::differences(ours, theirs, 3e-6) == 0);
}

TEST_CASE("SGD follows libtorch's, and LAMB takes each parameter's own norms") {
  const test::tensors ours = test::make_parameters();
  const test::tensors theirs = test::make_parameters();
  const auto train_both = [&](torch::optim::Optimizer&& fused,
                              const torch::optim::SGDOptions& options) {
    torch::optim::SGD plain(theirs, options);
    test::train(fused, ours, 1, 5);
    test::train(plain, theirs, 1, 5);
  };
  const auto options = torch::optim::SGDOptions(0.1).weight_decay(0.2);
  SECTION("SGD") { train_both(ss::torch_optimizer(ours, ss::sgd{0.1, 0.2}), options); }
  SECTION("SGD with momentum") {
    train_both(ss::torch_optimizer(ours, ss::momentum_sgd{0.1, 0.8, 0.3, 0.2}),
               torch::optim::SGDOptions(options).momentum(0.8).dampening(0.3));
  }
  SECTION("LAMB") {
    ss::torch_optimizer fused(ours, ss::lamb{.lr = 0.1, .eps = 0.25});
    test::train(fused, ours, 1, 1);
    const torch::NoGradGuard no_grad;
    test::set_gradients(theirs, 1);
    for (const at::Tensor& w : theirs) {
      const at::Tensor u = (w.grad() / (w.grad().abs() + 0.25)).to(at::kDouble);
      w.sub_(0.1 * w.to(at::kDouble).norm() / u.norm() * u);
    }
  }
  CHECK(test::differences(ours, theirs, 3e-6) == 0);
}

TEST_CASE("a closure runs with autograd on, before the update, and gives the loss") {
  const at::Tensor w = torch::full({3}, 2.0F).requires_grad_();
  ss::torch_optimizer<ss::lion> optimizer({w}, {.lr = 0.5});
  const torch::NoGradGuard no_grad;
  const at::Tensor loss = optimizer.step([&] {
    at::Tensor squares = w.square().sum();
    squares.backward();
    return squares;
  });
  CHECK(loss.item<float>() == 12);
  CHECK(w.equal(torch::full({3}, 1.5F)));

  CHECK_THROWS_AS(optimizer.step([]() -> at::Tensor { throw std::out_of_range("no data"); }),
                  std::out_of_range);
  optimizer.zero_grad();
  CHECK_FALSE(optimizer.step().defined());
  CHECK(w.equal(torch::full({3}, 1.5F)));
}

TEST_CASE("autograd notices that a step has overwritten the weights it saved") {
  const at::Tensor w = torch::ones({3}).requires_grad_();
  ss::torch_optimizer<ss::lion> optimizer({w});
  const at::Tensor stale = w.square().sum();
  test::train(optimizer, {w}, 1, 1);
  CHECK_THROWS_WITH(stale.backward(), test::contains("modified by an inplace operation"));
}

TEST_CASE("a group can be added, and a parameter's memory replaced, between steps") {
  const test::tensors ours = test::make_parameters();
  const test::tensors theirs = test::make_parameters();
  ss::torch_optimizer<ss::adamw> fused({ours[0]});
  torch::optim::AdamW plain(test::tensors{theirs[0]});
  test::train(fused, ours, 1, 2);
  test::train(plain, theirs, 1, 2);
  CHECK_THAT(test::refusal([&] { fused.add_param_group(test::tensors{torch::ones({2, 2}).t()}); }),
             test::contains("parameter 0 of group 1 is not contiguous"));
  fused.add_param_group({{ours[1]}, ss::torch_options{ss::adamw{.lr = 0.1}}.clone()});
  plain.add_param_group({{theirs[1]}, std::make_unique<torch::optim::AdamWOptions>(0.1)});
  ours[0].set_data(ours[0].detach().clone());
  test::train(fused, ours, 3, 4);
  test::train(plain, theirs, 3, 4);
  CHECK(test::differences(ours, theirs, 1e-6) == 0);
}

TEST_CASE("a 16-bit parameter is the rounding of a master that follows libtorch's AdamW") {
  const at::ScalarType type = GENERATE(at::kBFloat16, at::kHalf);
  const test::tensors ours = test::make_parameters();
  const test::tensors masters = test::make_parameters();
  const at::NoGradGuard no_grad;
  for (std::size_t i = 0; i < 3; ++i) {  // The last stays in fp32, in the same group.
    ours[i].set_data(ours[i].to(type));
    masters[i].copy_(ours[i]);
  }
  // Most of these updates are too small to move a 16-bit weight by themselves.
  ss::torch_optimizer<ss::adamw> fused(ours, {.lr = 1e-4});
  torch::optim::AdamW plain(masters, 1e-4);
  for (int t = 1; t <= 20; ++t) {
    test::set_gradients(ours, t);
    for (std::size_t i = 0; i < ours.size(); ++i) {
      masters[i].mutable_grad() = ours[i].grad().to(at::kFloat);
    }
    if (t == 8) {
      ours[0][5].fill_(3);
      masters[0][5].fill_(3);
    } else if (t == 14) {
      ours[1].set_data(at::ones_like(ours[1]));
      masters[1].fill_(1);
    }
    fused.step();
    plain.step();
  }
  for (std::size_t i = 0; i < 3; ++i) {
    const auto is_between =
        (masters[i] - 3e-6).to(type).le(ours[i]) & (masters[i] + 3e-6).to(type).ge(ours[i]);
    CHECK(ours[i].scalar_type() == type);
    CHECK(is_between.all().item<bool>());
  }
}

TEST_CASE("channels-last parameters get the same bits, whatever their gradients' order") {
  const at::ScalarType type = GENERATE(at::kFloat, at::kBFloat16);
  const bool is_3d = GENERATE(false, true);
  const auto order = is_3d ? at::MemoryFormat::ChannelsLast3d : at::MemoryFormat::ChannelsLast;
  const at::Tensor plain = torch::randn({5, 3, 2, 4, is_3d ? 2 : 1}).squeeze(-1).to(type);
  const at::Tensor turned = plain.contiguous(order);
  ss::torch_optimizer<ss::adamw> optimizer({plain, turned}, {.lr = 0.1});
  for (int t = 1; t <= 6; ++t) {
    test::set_gradients({plain}, t);
    turned.mutable_grad() = plain.grad().clone(t % 2 == 0 ? order : at::MemoryFormat::Contiguous);
    if (t == 5) {
      CHECK_FALSE(turned.is_contiguous());
      turned.set_data(turned.contiguous());
    }
    optimizer.step();
    REQUIRE(turned.equal(plain));
  }
}

TEST_CASE("parameters that the steps cannot take are refused by name") {
  const at::Tensor good = torch::ones({2, 3});
  const auto refusal = [&](const at::Tensor& bad) {
    return test::refusal([&] { const ss::torch_optimizer<ss::adamw> made({good, bad}); });
  };
  const auto says = [](const std::string& text) {
    return test::contains("parameter 1 of group 0 " + text);
  };
  CHECK_THAT(refusal(torch::ones({2, 3}).t()), says("is not contiguous, with the shape [3, 2]"));
  CHECK_THAT(refusal(good.to(at::kDouble)), says("has the dtype Double"));
  CHECK_THAT(refusal(good.to(at::kFloat8_e5m2)), says("has the dtype Float8_e5m2"));
  CHECK_THAT(refusal(good.to(at::kMeta)), says("is on the device meta"));
  CHECK_THAT(refusal(good.to_sparse()), says("has the layout Sparse"));
  CHECK_THAT(refusal(good), says("was listed before"));
  const at::Tensor for_inference = [] {
    const c10::InferenceMode inference;
    return torch::ones({2});
  }();
  CHECK_THAT(refusal(for_inference), says("was made under InferenceMode"));
  CHECK_THAT(test::refusal([&] {
               const ss::torch_optimizer<ss::adamw> made(
                   test::two_groups(test::make_parameters(), torch::optim::AdamWOptions{}));
             }),
             test::contains("group 1 has the options of another optimizer"));
}

TEST_CASE("a step that is refused for a later group leaves the earlier one as it was") {
  const test::tensors ours = test::make_parameters();
  const test::tensors untroubled = test::make_parameters();
  ss::torch_optimizer<ss::adamw> optimizer(test::two_groups(ours, ss::torch_options<ss::adamw>{}));
  ss::torch_optimizer<ss::adamw> other(untroubled);
  test::train(optimizer, ours, 1, 1);
  const auto refusal = [&] { return test::refusal([&] { optimizer.step(); }); };

  ours[1].mutable_grad() = torch::ones({1}).expand({13});
  CHECK_THAT(refusal(), test::contains("the gradient of parameter 0 of group 1 is not contiguous"));
  ours[1].mutable_grad() = torch::ones({13}).to_sparse();
  CHECK_THAT(refusal(), test::contains("has the layout Sparse; make it dense"));
  ours[1].mutable_grad() = torch::ones({12});
  CHECK_THAT(refusal(), test::contains("lengths differ"));
  test::set_gradients(ours, 1);
  optimizer.param_groups()[1].options().set_lr(-1);
  CHECK_THAT(refusal(), test::contains("adamw has lr = -1"));
  optimizer.param_groups()[1].options().set_lr(ss::adamw{}.lr);

  test::train(optimizer, ours, 2, 3);
  test::train(other, untroubled, 1, 3);
  CHECK(test::differences(ours, untroubled) == 0);
}
