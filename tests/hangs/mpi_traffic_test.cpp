// How the communicator uses MPI. MPI's profiling interface lets this file stand between the two.

#include <chrono>
#include <cstddef>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include <mpi.h>
#include <sys/resource.h>

#include "hangs/on_mpi.hpp"
#include "support/catch.hpp"

namespace {

constexpr int marked_bytes = 77'777;

/// These run before a message of `marked_bytes` is sent or received, and may change its length.
std::function<void(int&)> before_marked_send;
std::function<void(int&)> before_marked_receive;
int live_duplicates = 0;

long times_put_to_sleep() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_nvcsw;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): each MPI has its own names
int MPI_Isend(const void* from, int count, MPI_Datatype type, int peer, int tag, MPI_Comm comm,
              MPI_Request* request) {
  if (count == marked_bytes && before_marked_send) {
    before_marked_send(count);
  }
  return PMPI_Isend(from, count, type, peer, tag, comm, request);
}

int MPI_Irecv(void* to, int count, MPI_Datatype type, int peer, int tag, MPI_Comm comm,
              MPI_Request* request) {
  if (count == marked_bytes && before_marked_receive) {
    before_marked_receive(count);
  }
  return PMPI_Irecv(to, count, type, peer, tag, comm, request);
}

int MPI_Comm_idup(MPI_Comm comm, MPI_Comm* copy, MPI_Request* request) {
  ++live_duplicates;
  return PMPI_Comm_idup(comm, copy, request);
}

int MPI_Comm_free(MPI_Comm* comm) {
  --live_duplicates;
  return PMPI_Comm_free(comm);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

namespace test {
namespace {

/// What each of two ranks gets from an all-to-all of `marked_bytes`, after which `report` runs.
std::vector<std::string> marked_exchange(const std::function<std::string()>& report) {
  auto results = launch_mpi(2, {}, [&](shardstep::communicator_ref ranks, const auto& /*stall*/) {
    static const std::vector<std::byte> sent(marked_bytes);
    static std::vector<std::byte> received(2 * sent.size());
    if (ranks.rank() == 0) {
      before_marked_send = nullptr;
    } else {
      before_marked_receive = nullptr;
    }
    ranks.all_to_all(sent, 0, received);
    return report();
  });
  before_marked_send = before_marked_receive = nullptr;
  return results;
}

TEST_CASE("a rank never sleeps while its data is moving, however long that takes") {
  long at_start = 0;
  before_marked_send = [](int& /*count*/) {
    std::this_thread::sleep_for(std::chrono::milliseconds{1500});
  };
  before_marked_receive = [&](int& /*count*/) { at_start = times_put_to_sleep(); };
  const auto sleeps =
      marked_exchange([&] { return std::to_string(times_put_to_sleep() - at_start); });
  CHECK(std::stol(sleeps[0]) <
        30);  // Sleeping between polls after a second would make it hundreds.
}

TEST_CASE("a request that fails is an error that names the peer and the cause") {
  before_marked_send = [](int& count) { count = 100; };
  before_marked_receive = [](int& count) { count = 50; };
  CHECK_THAT(marked_exchange([] { return "nothing was thrown"; })[0],
             contains("rank 0 failed: the message from rank 1 gave") && contains("runcat"));
}

TEST_CASE("communicators that have been destroyed give their MPI_Comm back") {
  start_mpi();
  const int before = live_duplicates;
  for (int made = 0; made < 40; ++made) {
    shardstep::mpi_communicator ranks(MPI_COMM_WORLD);
    REQUIRE(shardstep::gather_values(ranks, made).back() == made);
  }
  CHECK(live_duplicates - before <= 3);
}

}  // namespace
}  // namespace test
