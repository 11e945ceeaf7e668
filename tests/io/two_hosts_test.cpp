// Two hosts that have different things at one path. With a working directory for each thread rank,
// a relative path names two folders.

#include <array>
#include <filesystem>
#include <functional>
#include <stdexcept>
#include <string>

#include <sched.h>

#include "io/alone.hpp"
#include "io/calls.hpp"
#include "support/catch.hpp"

namespace test {
namespace {

/// Its file is long enough for two ranks to divide the reading of it.
job hosted_job(int ranks) { return job_with({{.name = "w", .shape = {4'300'000}}}, ranks); }

/// Ranks 0 and 2 are on the first host, and rank 1 is on the second.
struct two_hosts {
  [[nodiscard]] std::string at(std::size_t host, const std::string& name) const {
    return folders.at(host).path() + "/" + name;
  }

  void copy_to_second(const std::string& name) const {
    std::filesystem::copy(at(0, name), at(1, name), std::filesystem::copy_options::recursive);
  }

  /// The error that all ranks get from `call`, after which the weights must be as they were.
  [[nodiscard]] std::string error_from(const job& run,
                                       const std::function<void(savable&)>& call) const {
    const std::filesystem::path start = std::filesystem::current_path();
    const names errors = on_ranks(3, [&](ss::communicator_ref ranks) -> std::string {
      trainer self(run, ranks);
      if (unshare(CLONE_FS) != 0) {
        throw std::runtime_error("unshare failed");
      }
      std::filesystem::current_path(folders.at(static_cast<std::size_t>(ranks.rank() % 2)).path());
      std::array<float, 1> first{7};
      self->write({}, 0, first);
      const std::string error = error_of([&] { call(*self.held); });
      self->read({}, 0, first);
      return (error == no_error) == (first[0] == 7) ? "the weights are wrong after " + error
                                                    : error;
    });
    std::filesystem::current_path(start);
    return errors == names(3, errors[0]) ? errors[0] : "the ranks differ";
  }

  std::array<scratch_folder, 2> folders;
};

bool can_be_two_hosts() {
  const bool can = unshare(CLONE_FS) == 0;
  if (!can) {
    WARN("skipped: files that differ between hosts, since threads cannot differ in that here");
  }
  return can;
}

const auto differs = contains("ranks do not all find the same");

TEST_CASE("weights load from equal copies, and not from two that differ in one element") {
  if (!can_be_two_hosts()) {
    return;
  }
  const two_hosts hosts;
  alone source(hosted_job(1));
  const auto loading = [&](const std::string& path) {
    return hosts.error_from(hosted_job(3), [&](savable& self) { load_weights(self, path); });
  };
  export_weights(*source, hosts.at(0, "model.safetensors"));
  CHECK_THAT(loading("."), differs && contains("(on rank 1) [host "));
  hosts.copy_to_second("model.safetensors");
  CHECK(loading(".") == no_error);

  source.self->write({}, 4'299'999, std::array{5.0F});
  export_weights(*source, hosts.at(1, "model.safetensors"));
  std::filesystem::last_write_time(
      hosts.at(1, "model.safetensors"),
      std::filesystem::last_write_time(hosts.at(0, "model.safetensors")));
  CHECK_THAT(loading("model.safetensors"), differs);

  write_file(hosts.at(0, "index.json"), R"({"weight_map": {"w": "model.safetensors"}})");
  hosts.copy_to_second("index.json");
  CHECK_THAT(loading("index.json"), differs && contains("model.safetensors'"));
  write_file(hosts.at(1, "index.json"), R"({"weight_map": {"w": "other.safetensors"}})");
  CHECK_THAT(loading("index.json"), differs && contains("index.json'"));
}

TEST_CASE("a checkpoint loads from equal copies, and from no others") {
  if (!can_be_two_hosts()) {
    return;
  }
  const two_hosts hosts;
  const job run = job_at(3, 3);
  const std::string first = "saves/checkpoint-000001-step-0";
  const auto resume = [](savable& self) { load_latest(self, "saves"); };
  const std::array<std::function<void(savable&)>, 3> loads{
      resume, [&](savable& self) { load(self, first); },
      [&](savable& self) { load_weights(self, first); }};
  const auto check_all = [&](const auto& matcher) {
    for (const auto& call : loads) {
      CHECK_THAT(hosts.error_from(run, call), matcher);
    }
  };
  const alone source(job_at(3, 1));
  const alone another(job_at(3, 1));
  save(*another, hosts.at(1, "saves"));
  check_all(differs);  // Rank 0 finds nothing.
  save(*source, hosts.at(0, "saves"));
  check_all(differs);

  std::filesystem::remove_all(hosts.at(1, "saves"));
  hosts.copy_to_second("saves");
  check_all(contains(std::string{no_error}));
  for (const std::size_t host : {0U, 1U}) {
    const std::string file = hosts.at(host, first + "/weights-00000.safetensors");
    const std::string sound = contents_of(file);
    write_file(file, sound.substr(0, sound.size() - 1) + '!');
    check_all(contains("are not those that were saved"));
    write_file(file, sound);
  }
  save(*source, hosts.at(0, "saves"));
  CHECK_THAT(hosts.error_from(run, resume), differs);
}

}  // namespace
}  // namespace test
