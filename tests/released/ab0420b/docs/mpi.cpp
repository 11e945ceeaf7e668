// The snippet of docs/ranks.md.

#include <shardstep/mpi.hpp>

namespace ss = shardstep;

void train(ss::communicator_ref ranks);

int main() {  // NOLINT(bugprone-exception-escape): run_mpi reports what train throws
  ss::run_mpi([](ss::mpi_communicator& ranks) { train(ranks); });
}
