// A resume never changes a run without a word.

#include <array>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <shardstep/rules/detail/own_fields.hpp>

#include "io/alone.hpp"
#include "io/calls.hpp"
#include "support/catch.hpp"

namespace test {
namespace {

job tuned_job(double lr_factor = 0.01, double decay_factor = 0) {
  job run =
      job_with({{.name = "a", .shape = {3}, .lr_factor = lr_factor},
                {.name = "b", .shape = {3}, .lr_factor = lr_factor, .decay_factor = decay_factor},
                {.name = "frozen", .shape = {3}, .lr_factor = lr_factor, .frozen = true}});
  run.how.precision = ss::precision_id::mixed_fp16;
  run.how.options.max_grad_norm = 1.5;
  run.how.options.loss_scale = ss::loss_scaling{.initial = 8, .window = 50};
  return run;
}

/// The one warning for loading `path` into `run`, or how many there were instead.
std::string warning_for(const job& run, const std::string& path) {
  names warnings;
  train(run, [&](trainer& self) {
    const loaded found = load(*self.held, path);
    if (self.rank() == 0) {
      warnings = found.warnings;
    }
    return outcome{};
  });
  return warnings.size() == 1 ? warnings[0] : std::to_string(warnings.size()) + " warnings";
}

TEST_CASE("each setting that shapes an update gives a warning with both values") {
  alone saver(tuned_job());
  saver.self.iterate();
  saver.self->set_lr(0.002);  // As a schedule does.
  const std::string path = save(*saver, saver.folder);
  const auto after = [&](const std::function<void(setup&)>& change) {
    job run = tuned_job();
    change(run.how);
    return warning_for(run, path);
  };
  const auto scaled = [&](ss::loss_scaling scaling) {
    return after([&](setup& how) { how.options.loss_scale = scaling; });
  };
  CHECK_THAT(warning_for(tuned_job(1), path),
             contains("lr_factor = 0.01 for tensor 'a', 'b'; going on with 1"));
  CHECK_THAT(warning_for(tuned_job(0.01, 2), path),
             contains("decay_factor = 0 for tensor 'b'; going on with 2"));
  CHECK_THAT(after([](setup& how) { how.options.max_grad_norm = 0; }),
             contains("max_grad_norm = 1.5; going on with 0"));
  CHECK_THAT(after([](setup& how) { how.options.max_micro_batches = 4; }),
             contains("max_micro_batches = 1; going on with 4"));
  CHECK_THAT(after([](setup& how) { how.options.rounding_seed = 9; }),
             contains("rounding_seed = 0") && contains("built with 9"));
  CHECK_THAT(after([](setup& how) { how.precision = ss::precision_id::mixed_bf16; }),
             contains("precision = fp16") && contains("going on with bf16"));
  CHECK_THAT(after([](setup& how) { std::get<ss::adamw>(how.rule).lr = 1e-5; }),
             contains("built with lr = 0.01, and this optimizer with 1e-05") &&
                 contains("saved rate of 0.002"));
  CHECK_THAT(scaled({.window = 7}), contains("(window 50,") && contains("with dynamic (window 7,"));
  CHECK_THAT(scaled({.window = 50, .hysteresis = 3}),
             contains("hysteresis 2") && contains("hysteresis 3"));
  CHECK_THAT(scaled({.window = 50, .consecutive_hysteresis = true}),
             contains("consecutive_hysteresis"));
  CHECK_THAT(scaled({.window = 50, .minimum = 2}), contains("minimum 1") && contains("minimum 2"));
  CHECK_THAT(scaled(ss::loss_scaling::fixed(8)),
             contains("= dynamic") && contains("with fixed at 8"));

  job elsewhere = tuned_job();
  elsewhere.ranks = 3;
  elsewhere.how.stage = 1;
  elsewhere.how.options.loss_scale = ss::loss_scaling{.initial = 1024, .window = 50};
  CHECK(warning_for(elsewhere, path) == "0 warnings");
}

TEST_CASE("a restored rate is reported at every resume, until the caller sets one") {
  job slower = tuned_job();
  std::get<ss::adamw>(slower.how.rule).lr = 1e-5;
  const alone first(tuned_job());
  alone second(slower);
  load(*second, save(*first, first.folder));
  CHECK(second.self->lr() == 0.01);
  CHECK_THAT(warning_for(slower, save(*second, second.folder)), contains("built with lr = 0.01"));
  second.self->set_lr(5e-6);
  CHECK(warning_for(slower, save(*second, second.folder)) == "0 warnings");
}

TEST_CASE("a released checkpoint gives no warning about what it never recorded") {
  job run = job_with({{.name = "weight", .shape = {20, 31}, .lr_factor = 0.5},
                      {.name = "base", .shape = {7}, .frozen = true},
                      {.name = "scalar", .decay_factor = 0}});
  run.how.options.max_grad_norm = 3;
  std::get<ss::adamw>(run.how.rule).lr = 0.5;
  const alone here(run);
  std::filesystem::copy(FIXTURES "/checkpoint_v2", here.at("checkpoint-000001-step-2"));
  std::filesystem::copy(FIXTURES "/checkpoint_v2", here.at("checkpoint-000002-step-2"));

  // Another run leaves them alone, and the run that goes on from them removes them.
  const alone stranger(run);
  std::filesystem::remove_all(save(*stranger, here.folder, 1));
  CHECK(checkpoints_in(here.folder).size() == 2);
  const loaded found = load_latest(*here, here.folder).value_or(loaded{});
  CHECK(found.step == 2);
  CHECK(found.warnings.empty());
  const std::string next = save(*here, here.folder, 2);
  load(*stranger, next);
  const std::string last = save(*stranger, here.folder, 2);
  CHECK(checkpoints_in(here.folder) == names{last, next});
}

TEST_CASE("a resume warns once that the random stream has changed, if it rounds with one") {
  job run = job_with({{.name = "weight", .shape = {20, 31}, .lr_factor = 0.5},
                      {.name = "base", .shape = {7}, .frozen = true},
                      {.name = "scalar", .decay_factor = 0}});
  run.how.options.rounding_seed = 77;
  CHECK(warning_for(run, FIXTURES "/checkpoint_v2") == "0 warnings");
  run.how.precision = ss::precision_id::compact;

  CHECK_THAT(warning_for(run, FIXTURES "/checkpoint_v2"), contains("another random stream"));
  const alone here(run);
  load(*here, FIXTURES "/checkpoint_v2");
  CHECK(warning_for(run, save(*here, here.folder)) == "0 warnings");
}

TEST_CASE("a resume keeps the size of the groups where it fits, and otherwise warns") {
  const scratch_folder folder;
  const auto on = [](std::vector<int> hosts, int group_size = 0) {
    job run = job_at(3, static_cast<int>(hosts.size()));
    run.hosts = std::move(hosts);
    run.how.options.group_size = group_size;
    return run;
  };
  const auto saved_by = [&](const job& run) {
    return on_ranks(run.ranks, [&](ss::communicator_ref ranks) {
      trainer self(run, ranks);
      self.iterate();
      return save(*self.held, folder.path());
    })[0];
  };
  const job two_hosts = on({0, 0, 1, 1});
  const job one_host = on({0, 0, 0, 0});
  for (const auto& [before, after] : {std::pair{two_hosts, one_host}, {one_host, two_hosts}}) {
    const std::string path = saved_by(before);
    const outcome resumed = train(after, [&](trainer& self) {
      const bool is_quiet = load(*self.held, path).warnings.empty();
      self.go_to(1);
      return is_quiet ? self.finish() : outcome{};
    });
    CHECK(state_difference(resumed, train(before)) == none);
  }
  const std::string in_pairs = saved_by(two_hosts);
  CHECK(warning_for(on({0, 0, 0, 1, 1, 1}), in_pairs) == "0 warnings");
  CHECK_THAT(warning_for(on({0, 0, 0}), in_pairs), contains("group_size = 2; going on with 3"));
  CHECK_THAT(warning_for(on({0, 0, 1, 1}, 4), in_pairs),
             contains("group_size = 2; going on with 4"));

  // One group stays one on one host, and keeps its size on several.
  const std::string in_one = saved_by(on({0, 0}));
  CHECK(warning_for(on({0, 0, 0}), in_one) == "0 warnings");
  CHECK_THAT(on_ranks(6,
                      [&](ss::communicator_ref ranks) {
                        const trainer self(on({0, 0, 0, 1, 1, 1}), ranks);
                        return load(*self.held, in_one).warnings.empty() ? self->exchange()
                                                                         : "a warning";
                      })[0],
             contains("groups of 2, as in the checkpoint"));
}

TEST_CASE("replicas save one copy, which loads on any shape, and export it") {
  const scratch_folder folder;
  job run = job_at(GENERATE(0, 3), 4);
  run.how.options.replicas = 2;
  std::string path;
  const std::string exported = folder.path() + "/model.safetensors";
  const outcome saved = train(run, [&](trainer& self) {
    outcome seen = self.finish();
    const std::string mine = save(*self.held, folder.path());
    export_weights(*self.held, exported);
    if (self.rank() == 0) {
      path = mine;
    }
    return seen;
  });
  CHECK(std::filesystem::exists(path + "/weights-00001.safetensors"));
  CHECK_FALSE(std::filesystem::exists(path + "/weights-00002.safetensors"));
  for (const auto& [ranks, replicas] : {std::pair{1, 1}, {3, 1}, {3, 3}, {6, 2}}) {
    job other = job_at(3, ranks);
    other.how.options.replicas = replicas;
    CAPTURE(name_of(other));
    CHECK(state_difference(train(other,
                                 [&](trainer& self) {
                                   return load(*self.held, path).warnings.empty() ? self.snapshot()
                                                                                  : outcome{};
                                 }),
                           saved) == none);
    CHECK(difference(train(other,
                           [&](trainer& self) {
                             load_weights(*self.held, exported);
                             return self.snapshot();
                           })
                         .weights,
                     saved.weights) == none);
  }
}

struct does_nothing {
  static constexpr std::string_view name = "own";
  static constexpr std::size_t state_count = 0;
  [[nodiscard]] static auto at_step(std::int64_t /*step*/) {
    return []<ss::lane_type L>(L& /*w*/, L /*g*/) {};
  }
};

enum class flavour : std::uint8_t { plain, sour };

struct many_fields : does_nothing {
  bool nesterov = true;
  double lr = 0.5;
  float limit = 0.25F;
  flavour taste = flavour::sour;
  std::array<double, 2> betas{0.9, 0.99};
  const char* note = "an address is no setting";
  std::optional<double> clip = 1.5;
  std::optional<float> floor{};
  alignas(16) int warmup[2]{3, -4};
};

struct derived_rule : ss::lion {
  float limit = 2;
};

/// It is no aggregate, so only its bytes can be told.
struct constructed_rule : does_nothing {
  constexpr explicit constructed_rule(std::uint8_t chosen = 0) : level(chosen) {}
  double lr = 0.5;
  std::uint8_t level;
};

TEST_CASE("the fields of a rule of the caller's own are found, whatever its shape") {
  using fields = std::vector<ss::detail::setting>;
  using ss::detail::own_fields;
  CHECK(own_fields(ss::adamw{}).empty());
  const auto field = [](int position, const char* value) {
    return ss::detail::setting{"field " + std::to_string(position) + " of own", value};
  };
  CHECK(own_fields(many_fields{}) == fields{field(1, "true"), field(3, "0.25"), field(4, "1"),
                                            field(5, "0.9"), field(6, "0.99"),
                                            field(7, "a pointer"), field(8, "1.5"),
                                            field(9, "unset"), field(10, "3"), field(11, "-4")});
  CHECK(own_fields(derived_rule{}) == fields{{"field 5 of lion", "2"}});
  constructed_rule scheduled(1);
  scheduled.lr = 7;
  CHECK(own_fields(scheduled) == own_fields(constructed_rule(1)));
  CHECK(own_fields(scheduled) != own_fields(constructed_rule(2)));
}

}  // namespace
}  // namespace test
