// The two-level sum: its order, how its groups are chosen, and what it sends.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <vector>

#include <shardstep/system/host.hpp>

#include "comm/mailbox.hpp"
#include "support/catch.hpp"
#include "support/standard_error.hpp"
#include "zero/trainer.hpp"

namespace test {
namespace {

/// The mean gradient of the first iteration, added in groups of `size` in plain float arithmetic.
tensors mean_in_groups(const job& run, int size) {
  tensors means;
  for (const ss::tensor_id id : run.how.layout.tensors()) {
    const ss::tensor_spec& spec = run.how.layout.tensor(id);
    std::vector<float>& mean = means.emplace_back(spec.frozen ? 0 : spec.size());
    for (std::size_t i = 0; i < mean.size(); ++i) {
      float total = 0;
      for (int first = 0; first < run.ranks; first += size) {
        float partial = 0;
        for (int rank = first; rank < first + size; ++rank) {
          partial += run.gradient_at({0, 0, rank, id, i});
        }
        total += partial;
      }
      mean[i] = rounded(run.how.precision, total / static_cast<float>(run.ranks));
    }
  }
  return means;
}

std::string exchange_of(const job& run) {
  return on_ranks(run.ranks,
                  [&](ss::communicator_ref ranks) { return trainer(run, ranks)->exchange(); })[0];
}

/// Rank 0 of 1,024 in hosts of 8. The others echo whatever it says, and no tensor moves.
class recorded_cluster {
 public:
  [[nodiscard]] static int rank() { return 0; }
  [[nodiscard]] static int size() { return 1024; }
  void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) const {
    for (std::uint64_t other = 0; other < 1024; ++other) {
      const std::uint64_t its_host = host_ + (other / 8);
      const bool is_host = std::ranges::equal(mine, as_bytes(std::span{&host_, 1}));
      std::memcpy(&all[other * mine.size()],
                  is_host ? as_bytes(std::span{&its_host, 1}).data() : mine.data(), mine.size());
    }
  }
  static void all_to_all(std::span<const std::byte> /*from*/, std::size_t /*stride*/,
                         std::span<std::byte> /*to*/) {}
  static void broadcast(std::span<std::byte> /*bytes*/, int /*root*/) {}

  friend ss::detail::transport& own_transport_of(recorded_cluster& self) { return self.wire; }

  struct : ss::detail::transport {
    void run(const ss::detail::transfer& what, void* /*stream*/) override { seen.push_back(what); }
    [[nodiscard]] std::size_t lanes() const override { return 8; }  // As MPI has.
    std::vector<ss::detail::transfer> seen;
  } wire;

 private:
  std::uint64_t host_ = ss::detail::checksum(ss::detail::host_on_network());
};

}  // namespace

TEST_CASE("a sum goes within groups and then across them, whichever way its bytes travel") {
  job run =
      job_at(GENERATE(0, 2, 3), 6, GENERATE(ss::precision_id::fp32, ss::precision_id::mixed_bf16));
  run.how.rule = gradient_probe;
  run.micro_batches = {1};
  run.how.options.reduce_buffer_bytes = 1;
  run.how.layout.add_unit("long", {{.name = "long", .shape = {5000}}});
  for (const int size : {1, 2, 3, 6}) {
    const tensors expected = mean_in_groups(run, size);
    run.how.options.group_size = size;
    job interleaved = run;
    interleaved.hosts = {0, 1, 0, 1, 0, 1};
    for (const job& way : {run, copying(run), interleaved}) {
      CAPTURE(name_of(way));
      CHECK(difference(train(way).states[0], expected) == none);
    }
  }
  if (run.how.precision == ss::precision_id::fp32) {
    CHECK(difference(mean_in_groups(run, 2), mean_in_groups(run, 6)) != none);
  }
}

TEST_CASE("a communicator of the caller's own adds in the same groups") {
  job run = job_at(3, 4);
  run.how.options.group_size = 2;
  run.how.options.overlap = false;
  outcome found;
  mailbox::run(4, [&](mailbox& self) {
    outcome mine = trainer(run, self).finish();
    if (self.rank() == 0) {
      found = std::move(mine);
    }
  });
  CHECK(difference(found, train(run)) == none);
}

TEST_CASE("groups default to the ranks of a host, or to what divides those of every host") {
  struct cluster {
    std::vector<int> hosts;
    int group_size;
    std::string told;
  };
  for (const cluster& each : {cluster{{0, 0, 0, 1, 1, 1}, 3, "; sums in groups of 3"},
                              {{0, 0, 0, 0, 1, 1}, 2, "; sums in groups of 2"},
                              {{0, 1, 0, 1, 0, 1}, 3, "; sums in groups of 3, which span hosts"},
                              {{0, 0, 0, 0, 0, 1}, 6, ""},
                              {{0, 1, 2, 3, 4, 5}, 6, ""}}) {
    job run = job_at(3, 6);
    run.hosts = each.hosts;
    job on_one_host = job_at(3, 6);
    on_one_host.how.options.group_size = each.group_size;
    CAPTURE(name_of(run));
    CHECK(exchange_of(run) == "copying, because the ranks are on several hosts" + each.told);
    CHECK(difference(train(run), train(on_one_host)) == none);
  }
}

TEST_CASE("a size that does not divide a replica is refused") {
  job run = job_at(1, 4);
  run.how.options.group_size = GENERATE(3, -1);
  CHECK_THAT(error_of([&] { train(run); }),
             contains("usage_error") && contains("divides the 4 ranks"));
}

TEST_CASE("threads have no native reduction, and use the ordered one") {
  job run = job_at(2, 3);
  const outcome expected = train(run);
  run.how.options.reduction = ss::reduction_method::native;
  outcome found;
  CHECK_THAT(standard_error_of([&] { found = train(run); }), contains("will use the ordered one"));
  CHECK(difference(found, expected) == none);
}

TEST_CASE(
    "on 1,024 ranks a unit of 400 MB takes a few long collectives, and an eighth leaves in fp32") {
  constexpr std::size_t elements = std::size_t{1024} * 763 * ss::block_size;
  ss::layout model;
  const ss::unit_id unit = model.add_unit("layer", {{.name = "layer", .shape = {elements}}});
  recorded_cluster ranks;
  ss::gradient_shard<ss::precision::mixed_bf16> gradients({model, ss::zero<3>{}, 0, 1024}, ranks,
                                                          {.overlap = false});
  gradients.reduce(gradients.open(unit, ss::gradient_start::unset));

  // MPI starts a barrier beside each first round.
  const auto first_rounds =
      std::ranges::count(ranks.wire.seen, false, &ss::detail::transfer::is_later_round);
  CHECK(std::ssize(ranks.wire.seen) + first_rounds <= 8);
  std::size_t leaving_the_host = 0;
  for (const ss::detail::transfer& each : ranks.wire.seen) {
    CHECK(each.bytes >= std::size_t{64} << 10U);
    for (std::size_t place = 0; place < each.among.size; ++place) {
      leaving_the_host += each.among.member(place) >= 8 ? each.runs * each.bytes : 0;
    }
  }
  CHECK(leaving_the_host == elements / 1024 * 127 * sizeof(float));
}

}  // namespace test
