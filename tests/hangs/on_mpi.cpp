#include "hangs/on_mpi.hpp"

#include <chrono>
#include <cstddef>
#include <exception>
#include <stdexcept>

#include <shardstep/comm/detail/mpi_support.hpp>

#include "hangs/ranks.hpp"

namespace test {
namespace {

namespace ss = shardstep;

/// A barrier that leaves the cores to the ranks that are still working.
void wait_for_everyone() {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibarrier(MPI_COMM_WORLD, &request);
  if (!ss::detail::completes_within(request, std::chrono::minutes{5})) {
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
}

std::string text_of_rank(std::string text, int rank) {
  auto length = static_cast<int>(text.size());
  MPI_Bcast(&length, 1, MPI_INT, rank, MPI_COMM_WORLD);
  text.resize(static_cast<std::size_t>(length));
  MPI_Bcast(text.data(), length, MPI_CHAR, rank, MPI_COMM_WORLD);
  return text;
}

}  // namespace

void start_mpi() {
  struct running_mpi {
    running_mpi() {
      int level = 0;
      MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level);
    }
    ~running_mpi() { MPI_Finalize(); }
  };
  static const running_mpi once;
}

std::vector<std::string> launch_mpi(int size, const ss::mpi_options& options,
                                    const rank_work& work) {
  start_mpi();
  if (static_cast<std::size_t>(size) > ss::detail::mpi_size(MPI_COMM_WORLD)) {
    throw std::logic_error("start this test on " + std::to_string(size) + " processes or more");
  }
  const auto rank = static_cast<int>(ss::detail::mpi_rank(MPI_COMM_WORLD));
  MPI_Comm chosen = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank < size ? 0 : MPI_UNDEFINED, rank, &chosen);
  std::string result;
  bool stalled = false;
  if (rank < size) {
    ss::mpi_communicator self(chosen, options);
    MPI_Comm_free(&chosen);
    try {
      result = work(self, [&] {
        stalled = true;
        wait_for_everyone();
      });
    } catch (const std::exception& error) {
      result = error.what();
      self.abort(result);
    }
  }
  if (!stalled) {
    wait_for_everyone();
  }
  std::vector<std::string> results;
  results.reserve(static_cast<std::size_t>(size));
  for (int from = 0; from < size; ++from) {
    results.push_back(text_of_rank(result, from));
  }
  return results;
}

std::vector<std::string> launch_ranks(int size, std::chrono::duration<double> timeout,
                                      const rank_work& work) {
  return launch_mpi(size, {.timeout = timeout}, work);
}

}  // namespace test
