// A forked child cannot reach its parent's run. tests/hangs/jobs.sh has the same for several ranks.

#include <array>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <shardstep/system/serial_worker.hpp>

#include "io/calls.hpp"
#include "memory/counting_resource.hpp"
#include "process/child.hpp"
#include "support/catch.hpp"

namespace test {
namespace {

TEST_CASE("a child's calls on an optimizer with files are refused, and change nothing") {
  const scratch_folder folder;
  job run = in_files(job_at(3, 1), folder.path());
  run.how.options.offload.io_uring = GENERATE(true, false);
  alone here(run);
  here.self.iterate();
  const std::string saved = save(*here, here.folder);
  std::array<float, 1> value{};
  const std::vector<std::function<void()>> calls{
      [&] { here.self.iterate(); },
      [&] { here.self->gradients({}); },
      [&] { here.self->step({}); },
      [&] { here.self->initialize([](auto&&...) {}); },
      [&] { here.self->write({}, 0, value); },
      [&] { here.self->read({}, 0, value); },
      [&] { here.self->read_state(0, {}, 0, value); },
      [&] { here.self->discard_gradients(); },
      [&] { save(*here, here.folder); },
      [&] { load(*here, saved); },
      [&] { load_weights(*here, saved); },
      [&] { export_weights(*here, here.at("model.safetensors")); }};
  for (const auto& call : calls) {
    CHECK_THAT(in_child([&] { return error_of(call); }),
               contains("usage_error") && contains("cannot be used after fork"));
  }
  CHECK(difference(here.self.finish(), train(job_at(3, 1))) == none);
}

TEST_CASE("a child's destructor frees nothing and waits for nothing") {
  const scratch_folder folder;
  counting_resource memory;
  job run = GENERATE(true, false) ? in_files(job_at(3, 1), folder.path()) : job_at(3, 1);
  run.how.options.memory = &memory;
  alone here(run);
  here.self.iterate();
  CHECK(in_child([&] {
          const std::size_t before = memory.in_use();
          here.self.held.reset();
          return memory.in_use() == before && before > 0 ? "untouched" : "freed";
        }) == "untouched");
  CHECK(difference(here.self.finish(), train(job_at(3, 1))) == none);
}

TEST_CASE("a child may train its own copy of one rank in memory, on several threads") {
  job run = large_job();
  run.how.threads = 2;
  const outcome expected = train(run);
  alone here(run);
  here.self.iterate();
  CHECK(in_child([&] { return difference(here.self.finish(), expected); }) == none);
  CHECK(difference(here.self.finish(), expected) == none);
}

TEST_CASE("a child cannot use a communicator, and can destroy it") {
  auto threads = ss::thread_communicator::create(1);
  auto wrapped = std::make_unique<ss::with_overlap>(threads[0]);
  worker_of(ss::communicator_ref{threads[0]})->start();
  worker_of(ss::communicator_ref{*wrapped})->start();
  for (const ss::communicator_ref ranks : {ss::communicator_ref{threads[0]}, {*wrapped}}) {
    CHECK_THAT(in_child([&] { return error_of([&] { (void)ss::gather_values(ranks, 1); }); }),
               contains("this communicator belongs to process"));
  }
  CHECK(in_child([&] {
          wrapped.reset();
          threads.clear();
          return "done";
        }) == "done");
  CHECK(ss::gather_values(*wrapped, 7) == std::vector{7});
}

}  // namespace
}  // namespace test
