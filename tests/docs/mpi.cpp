// The snippet of docs/ranks.md, which CTest starts as 3 processes.

#include <stdexcept>
#include <vector>

#include <shardstep/mpi.hpp>

namespace ss = shardstep;

namespace {

/// If this throws, `run_mpi` ends the job with status 1.
void train(ss::communicator_ref ranks) {
  if (ss::gather_values(ranks, 10 + ranks.rank()) != std::vector{10, 11, 12}) {
    throw std::runtime_error("the values are not those of ranks 0, 1 and 2");
  }
}

}  // namespace

int main() {  // NOLINT(bugprone-exception-escape): run_mpi reports what train throws
  ss::run_mpi([](ss::mpi_communicator& ranks) { train(ranks); });
}
