#include "launch.hpp"

#include <chrono>
#include <optional>

#include <shardstep/comm/threads.hpp>
#ifdef TRAIN_GPT_MPI
#include <shardstep/comm/mpi.hpp>
#endif

#include "flags.hpp"

namespace train_gpt {

namespace ss = shardstep;

void launch(const settings& asked, const std::function<rank_work(const settings&)>& prepare) {
  const std::chrono::duration<double> timeout(asked.timeout);
  if (asked.comm == "mpi") {
#ifdef TRAIN_GPT_MPI
    ss::run_mpi(
        [&](ss::mpi_communicator& ranks) { prepare(with_ranks(asked, ranks.size()))(ranks); },
        {.timeout = timeout});
    return;
#else
    throw cli::flag_error(
        "--comm mpi needs MPI, which this build lacks; install it and build again");
#endif
  }
  const settings run = with_ranks(asked, std::nullopt);
  const rank_work work = prepare(run);
  ss::run_ranks(run.ranks, [&](ss::thread_communicator& ranks) { work(ranks); },
                {.timeout = timeout});
}

}  // namespace train_gpt
