// One rank goes wrong at a random call. Every other rank is told which, no rank updates after the
// fault, and no gather ever gives other weights than a sound run has at that step.

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <random>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "hangs/ranks.hpp"
#include "support/catch.hpp"
#include "zero/trainer.hpp"

namespace test {
namespace {

constexpr std::size_t unit_count = 5;
/// From the third on, the ranks follow an agreed order.
constexpr int iterations = 4;
/// A gather for each unit and pass, a reduction for each unit, and the step.
constexpr int calls_per_iteration = 3 * unit_count + 1;

enum class fault : std::uint8_t {
  throws,
  leaves,
  skips_a_call,
  takes_another_unit,
  gathers_once_more,
  makes_its_own_collective,
  transport_fails,
  stalls
};

struct plot {
  job run;
  fault kind{};
  int culprit = 0;
  int call = 0;
};

plot random_plot(unsigned seed) {
  std::mt19937 engine(seed);
  const auto below = [&](int limit) {
    return static_cast<int>(engine() % static_cast<unsigned>(limit));
  };
  const int stage = std::array{0, 1, 2, 3, 3, 3}.at(engine() % 6);
  plot made{job_at(stage, 2 + below(2), ss::precision_id::mixed_bf16)};
  // Equal sizes, so that the transport alone cannot tell the units apart. The first is resident.
  made.run.how.layout = {};
  for (std::size_t unit = 0; unit < unit_count; ++unit) {
    const std::string name = "block." + std::to_string(unit);
    made.run.how.layout.add_unit(name, {{.name = name, .shape = {unit == 0 ? 100 : 700}}});
  }
  made.run.how.options.buckets = {.largest_resident_unit = 256, .update_wave = 1};
  made.run.how.options.overlap = below(4) != 0;
  made.run.how.options.prefetch_bytes = 3500 * below(3);
  // A stall takes the whole timeout, so there are few.
  made.kind = seed % 25 == 0 ? fault::stalls : static_cast<fault>(below(7));
  made.culprit = below(made.run.ranks);
  made.call = below(iterations * calls_per_iteration);
  made.run.how.options.share_memory = below(3) == 0;
  made.run.how.options.replicas = stage < 2 && below(3) == 0 ? made.run.ranks : 1;
  // At stages 0 and 1 a gather is local, and so is the resident unit's reduction. So these faults
  // are moved to the reduction of another unit.
  const int place = made.call % calls_per_iteration;
  if (stage < 2 && made.kind >= fault::skips_a_call && made.kind <= fault::gathers_once_more) {
    made.kind = made.kind == fault::gathers_once_more ? fault::skips_a_call : made.kind;
    made.call += static_cast<int>(unit_count) + 1 + (2 * (place % 3)) - place;
  }
  return made;
}

/// Passes calls on until its luck runs out.
struct failing_transport {
  ss::communicator_ref inner;
  std::optional<int> calls_left;

  [[nodiscard]] int rank() const { return inner.rank(); }
  [[nodiscard]] int size() const { return inner.size(); }
  void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) {
    count_call();
    inner.all_gather(mine, all);
  }
  void all_to_all(std::span<const std::byte> from, std::size_t stride, std::span<std::byte> to) {
    count_call();
    inner.all_to_all(from, stride, to);
  }
  void broadcast(std::span<std::byte> bytes, int root) {
    count_call();
    inner.broadcast(bytes, root);
  }
  void count_call() {
    if (calls_left && (*calls_left)-- <= 0) {
      throw std::runtime_error("the network is down");
    }
  }
};

/// Weights by step count and unit.
using history = std::map<std::pair<std::int64_t, ss::unit_id>, std::vector<float>>;

/// The training loop, with each call open to a fault.
class scripted_rank {
  struct left {};

 public:
  using observer = std::function<void(history::key_type, std::vector<float>)>;

  scripted_rank(const plot& story, bool guilty, ss::communicator_ref ranks,
                std::function<void()> stall, observer observe)
      : story_(&story),
        guilty_(guilty),
        ranks_(ranks),
        stall_(std::move(stall)),
        observe_(std::move(observe)) {}

  /// The steps made, and the error.
  std::string run() {
    const std::string error = error_of([&] {
      try {
        train_to_the_end();
      } catch (const left&) {
        return;
      }
    });
    return std::to_string(steps_) + " " + error;
  }

 private:
  void train_to_the_end() {
    trainer self(story_->run, ranks_);
    const auto look = [&](ss::unit_id unit) {
      observe_({steps_, unit}, self->gather(unit)->values(ss::tensor_id{ss::index_of(unit)}));
    };
    const auto reduce = [&](ss::unit_id unit) {
      const handle gradients = self->gradients(unit);
      self.fill(gradients);
      self->reduce(gradients);
    };
    for (int iteration = 0; iteration < iterations; ++iteration) {
      for (std::size_t unit = 0; unit < unit_count; ++unit) {
        make_call(look, unit, look);
      }
      for (std::size_t unit = unit_count; unit-- > 0;) {
        make_call(look, unit, look);
        make_call(reduce, unit, look);
      }
      make_call([&](ss::unit_id unit) { unit == ss::unit_id{0} ? self.step() : look(unit); }, 0,
                look);
      steps_ = self->step_count();
    }
  }

  void make_call(const std::function<void(ss::unit_id)>& call, std::size_t unit,
                 const std::function<void(ss::unit_id)>& look) {
    if (calls_++ != story_->call || !guilty_) {
      call(ss::unit_id{unit});
      return;
    }
    switch (story_->kind) {
      case fault::throws:
        throw std::runtime_error("a bad batch");
      case fault::leaves:
        throw left{};
      case fault::skips_a_call:
        return;
      case fault::takes_another_unit:
        unit = (unit + 1) % unit_count;
        break;
      case fault::gathers_once_more:
        look(ss::unit_id{unit});
        break;
      case fault::makes_its_own_collective:
        (void)ss::gather_values(ranks_, 'x');
        break;
      case fault::stalls:
        stall_();
        break;
      case fault::transport_fails:
        break;
    }
    call(ss::unit_id{unit});
  }

  const plot* story_;
  bool guilty_;
  ss::communicator_ref ranks_;
  std::function<void()> stall_;
  observer observe_;
  int calls_ = 0;
  std::int64_t steps_ = 0;
};

history sound_history(const plot& story) {
  history weights;
  launch_threads(story.run.ranks, std::chrono::seconds{60}, [&](auto ranks, const auto& stall) {
    const auto keep = [&](history::key_type key, std::vector<float> values) {
      if (ranks.rank() == 0) {
        weights[key] = std::move(values);
      }
    };
    return scripted_rank(story, false, ranks, stall, keep).run();
  });
  return weights;
}

std::string play(const plot& story, const history& sound, ss::communicator_ref ranks,
                 const std::function<void()>& stall) {
  const bool guilty = ranks.rank() == story.culprit;
  failing_transport unlucky{ranks, guilty ? std::optional{story.call} : std::nullopt};
  ss::with_overlap wrapped(unlucky);
  std::string verdict;
  const auto compare = [&](history::key_type key, const std::vector<float>& values) {
    verdict = sound.at(key) == values ? verdict : " WRONG DATA";
  };
  const auto used = story.kind == fault::transport_fails ? ss::communicator_ref(wrapped) : ranks;
  const std::string result = scripted_rank(story, guilty, used, stall, compare).run();
  return result + verdict;
}

}  // namespace

TEST_CASE("a fault at a random call is an error on the other ranks, and never wrong data") {
  const auto seed = GENERATE(range(0U, 300U));
  const plot story = random_plot(seed);
  CAPTURE(seed, name_of(story.run), story.kind, story.culprit, story.call);
  const history sound = sound_history(story);
  REQUIRE(sound.size() == iterations * unit_count);

  const std::chrono::duration<double> timeout{story.kind == fault::stalls ? 0.5 : 60.0};
  const auto results = launch_ranks(story.run.ranks, timeout, [&](auto ranks, const auto& stall) {
    return play(story, sound, ranks, stall);
  });
  for (int rank = 0; rank < story.run.ranks; ++rank) {
    const std::string& result = results.at(static_cast<std::size_t>(rank));
    CAPTURE(rank, result);
    CHECK_THAT(result, !contains("WRONG DATA"));
    if (story.kind != fault::transport_fails) {
      CHECK(std::stoi(result) <= story.call / calls_per_iteration);
    }
    if (rank != story.culprit) {
      CHECK_THAT(result, contains("communication_error") &&
                             contains("rank " + std::to_string(story.culprit)));
      CHECK((result.find("timeout") != std::string::npos) == (story.kind == fault::stalls));
    }
  }
}

}  // namespace test
