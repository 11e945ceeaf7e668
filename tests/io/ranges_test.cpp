// A finite weight never becomes infinite without an error that names it.

#include <array>
#include <cmath>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <shardstep/storage/detail/weight_range.hpp>

#include "io/alone.hpp"
#include "io/calls.hpp"
#include "support/catch.hpp"
#include "support/refusal.hpp"

namespace test {
namespace {

job two_tensors(ss::precision_id precision, int ranks = 1) {
  job run = job_with({{.name = "w", .shape = {600}}, {.name = "f", .shape = {600}, .frozen = true}},
                     ranks);
  run.how.precision = precision;
  return run;
}

TEST_CASE("the first value that is too large is the first that rounds to infinity") {
  const auto check = []<class T>(T /*element*/, float least) {
    for (const float value : {least, -least, std::nextafter(least, 0.0F), INFINITY, NAN, 0.0F}) {
      const bool overflows = std::isfinite(value) && std::isinf(static_cast<float>(T(value)));
      CHECK((ss::detail::first_too_large<T>(std::array{value}) != nullptr) == overflows);
      CHECK(overflows == (std::abs(value) == least));
    }
  };
  check(ss::fp16{}, 65520.0F);
  check(ss::bf16{}, 0x1.ffp127F);
}

TEST_CASE("a weight that its type cannot hold is refused by name, wherever it is set") {
  const auto precision =
      GENERATE(ss::precision_id::mixed_fp16, ss::precision_id::mixed_bf16, ss::precision_id::split,
               ss::precision_id::pure_bf16, ss::precision_id::compact);
  const std::string name = GENERATE("w", "f");
  const float large = precision == ss::precision_id::mixed_fp16 ? 1e5F : -3.4e38F;
  alone wide(two_tensors(ss::precision_id::fp32));
  const ss::tensor_id tensor = wide.self.tensor(name);
  wide.self->write(tensor, 599, std::array{large});
  const std::string checkpoint = save(*wide, wide.folder);
  export_weights(*wide, wide.at("model.safetensors"));

  const job run = two_tensors(precision, 2);
  const names results = on_ranks(2, [&](ss::communicator_ref ranks) {
    trainer self(run, ranks);
    const outcome before = self.finish();
    std::string errors =
        error_of([&] { self->write(tensor, 598, std::array{1.0F, large}); }) + '\n';
    errors += error_of([&] { load(*self.held, checkpoint); }) + '\n';
    errors += error_of([&] { load_weights(*self.held, checkpoint); }) + '\n';
    errors += error_of([&] { load_weights(*self.held, wide.at("model.safetensors")); }) + '\n';
    if (const std::string changed = difference(self.snapshot(), before); changed != none) {
      return changed;
    }
    errors += error_of([&] { load_weights(*make_optimizer(run.how, ranks), checkpoint); }) + '\n';
    return errors + error_of([&] {
             self->initialize([&](ss::tensor_id id, std::size_t first, std::span<float> values) {
               values.back() = id == tensor && first + values.size() == 600 ? large : 0;
             });
           });
  });
  CAPTURE(precision);
  CHECK(results[0] == results[1]);
  const auto lines = ss::detail::split(results[0], '\n');
  CHECK(lines.size() == 6);
  for (const std::string_view line : lines) {
    CHECK_THAT(std::string{line},
               contains("usage_error: shardstep: tensor '" + name + "' would hold") &&
                   contains("too large for"));
  }
}

TEST_CASE("a weight in fp64 that fp32 cannot hold is refused too") {
  const alone here(job_with({{.name = "w"}}));
  const std::string header = R"({"w":{"dtype":"F64","shape":[],"data_offsets":[0,8]}})";
  const auto bytes_of = [](auto value) {
    return std::string(reinterpret_cast<const char*>(&value), sizeof value);
  };
  write_file(here.at("wide"), bytes_of(std::uint64_t{header.size()}) + header + bytes_of(1e300));
  CHECK_THAT(refusal([&] { load_weights(*here, here.at("wide")); }),
             contains("tensor 'w' would hold 1e+300, which is too large for fp32"));
  CHECK(here.self.snapshot().weights[0][0] == initial_weight({}, 0));
}

TEST_CASE("an fp16 weight that grows out of range is named in the error that follows") {
  job run = two_tensors(ss::precision_id::mixed_fp16, GENERATE(1, 2));
  run.how.rule = ss::lion{.lr = 100};
  run.how.options.loss_scale = GENERATE(ss::loss_scaling{.initial = 4}, ss::loss_scaling::fixed(4));
  run.micro_batches.assign(12, 1);
  run.gradient = [](const site& at) { return at.iteration == 0 ? -1.0F : INFINITY; };
  for (const std::string& error : on_ranks(run.ranks, [&](ss::communicator_ref ranks) {
         trainer self(run, ranks);
         self->write(self.tensor("w"), 599, std::array{65500.0F});
         return error_of([&] { self.finish(); });
       })) {
    CHECK_THAT(error, contains("the weight 'w' has reached 65600, which is not finite in fp16"));
  }
}

TEST_CASE("a save that could not be loaded is refused, and the last checkpoint stays") {
  job run = two_tensors(ss::precision_id::mixed_fp16);
  run.how.rule = ss::lion{.lr = 100};
  run.gradient = [](const site& /*at*/) { return -1.0F; };
  run.how.options.loss_scale = ss::loss_scaling::fixed(1);
  alone here(run);
  here.self->write(here.self.tensor("w"), 599, std::array{65500.0F});
  const std::string good = save(*here, here.folder, 1);
  here.self.iterate();
  CHECK_THAT(refusal([&] { save(*here, here.folder, 1); }),
             contains("cannot save: the weight 'w' has reached 65600"));
  CHECK(load_latest(*here, here.folder).value_or(loaded{}).path == good);
}

}  // namespace
}  // namespace test
