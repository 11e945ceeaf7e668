#include <sstream>
#include <string>

#include "interop/libtorch_support.hpp"
#include "support/standard_error.hpp"

namespace {

namespace ss = shardstep;

std::string saved(const torch::optim::Optimizer& optimizer) {
  std::ostringstream bytes;
  torch::save(optimizer, bytes);
  return bytes.str();
}

void restore(torch::optim::Optimizer& optimizer, const std::string& bytes) {
  torch::load(optimizer, bytes.data(), bytes.size());
}

}  // namespace

TEST_CASE("a loaded optimizer continues with the same bits") {
  const at::ScalarType type = GENERATE(at::kFloat, at::kBFloat16);
  const test::tensors first = test::make_parameters(type);
  const ss::adamw second{.lr = 0.03, .beta1 = 0.8, .beta2 = 0.9, .eps = 1e-3, .weight_decay = 0.2};
  ss::torch_optimizer<ss::adamw> original(test::two_groups(first, ss::torch_options{second}));
  // Parameter 1 has taken one step and parameter 2 none.
  test::train(original, {first[0], first[1]}, 1, 1);
  original.zero_grad();
  test::train(original, {first[0], first[3]}, 2, 3);
  original.param_groups()[0].options().set_lr(0.25);

  // What this one has learnt must go.
  const test::tensors copy = test::make_parameters(type);
  ss::torch_optimizer<ss::adamw> resumed(test::two_groups(copy, ss::torch_options<ss::adamw>{}));
  test::train(resumed, copy, 7, 8);
  for (std::size_t i = 0; i < copy.size(); ++i) {
    copy[i].detach().copy_(first[i].detach());
  }
  restore(resumed, saved(original));

  test::train(original, first, 4, 6);
  test::train(resumed, copy, 4, 6);
  CHECK(test::differences(copy, first) == 0);
}

TEST_CASE("an archive that does not fit is refused, and changes nothing") {
  const test::tensors ours = test::make_parameters();
  const test::tensors untroubled = test::make_parameters();
  ss::torch_optimizer<ss::adamw> optimizer(ours);
  ss::torch_optimizer<ss::adamw> other(untroubled);
  test::train(optimizer, ours, 1, 2);

  const auto refusal = [&](torch::optim::Optimizer&& from) {
    test::train(from, from.param_groups()[0].params(), 1, 1);
    return test::refusal<ss::error>([&] { restore(optimizer, saved(from)); });
  };
  using adamw = ss::torch_optimizer<ss::adamw>;
  const test::tensors p = test::make_parameters();
  CHECK_THAT(refusal(ss::torch_optimizer<ss::lion>(p)),
             test::contains("the archive is of lion, but this optimizer is adamw"));
  CHECK_THAT(refusal(torch::optim::AdamW(p)), test::contains("the archive has no valid 'rule'"));
  CHECK_THAT(refusal(adamw(test::two_groups(p, ss::torch_options<ss::adamw>{}))),
             test::contains("groups = 2, but this optimizer has 1"));
  CHECK_THAT(refusal(adamw({p[0], p[1]}, {.lr = 1})),
             test::contains("group0/parameters = 2, but this optimizer has 4"));
  CHECK_THAT(refusal(adamw({p[0], p[1], p[3], p[2]}, {.lr = 1})),
             test::contains("group0/2/state0 has the shape [0, 4], but its parameter has []"));

  test::train(optimizer, ours, 3, 4);
  test::train(other, untroubled, 1, 4);
  CHECK(test::differences(ours, untroubled) == 0);
}

TEST_CASE("a load says which settings are not the saved ones") {
  const test::tensors p = test::make_parameters();
  ss::torch_optimizer<ss::adamw> original(p, {.lr = 0.125, .weight_decay = 0.25});
  original.param_groups()[0].options().set_lr(0.0625);
  const auto told = [&](const ss::adamw& rule) {
    ss::torch_optimizer<ss::adamw> resumed(p, rule);
    return test::standard_error_of([&] { restore(resumed, saved(original)); });
  };
  CHECK(told({.lr = 0.125, .weight_decay = 0.25}).empty());
  CHECK_THAT(told({.lr = 0.125, .weight_decay = 0.5}),
             test::contains("weight_decay = 0.25, and this optimizer has 0.5"));
  CHECK_THAT(told({.lr = 0.5, .weight_decay = 0.25}),
             test::contains("initial_lr = 0.125, and this optimizer has 0.5"));
}

TEST_CASE("a group that changes only its decay keeps the optimizer's rate") {
  const test::tensors p = test::make_parameters();
  ss::torch_optimizer<ss::adamw> optimizer(test::tensors{p[0]}, {.lr = 1e-5, .beta2 = 0.95});
  optimizer.add_param_group({p[1]}, [](ss::adamw& rule) { rule.weight_decay = 0; });
  const auto& rule =
      dynamic_cast<ss::torch_options<ss::adamw>&>(optimizer.param_groups().at(1).options()).rule;
  CHECK((rule.lr == 1e-5 && rule.beta2 == 0.95 && rule.weight_decay == 0));
}
