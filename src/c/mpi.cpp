// Ranks that are MPI processes. The caller starts and ends MPI, since `run_mpi` ends a failed job.

#include <memory>

#include <shardstep/comm/mpi.hpp>

#include "handles.hpp"

namespace shardstep::detail::c {

extern "C" shardstep_status shardstep_ranks_create_mpi(MPI_Comm comm, double timeout,
                                                       shardstep_ranks** ranks) {
  return create(ranks, [&] {
    return ranks_over(std::make_shared<mpi_communicator>(comm, with_timeout<mpi_options>(timeout)));
  });
}

}  // namespace shardstep::detail::c
