// Starts the ranks, as threads or as MPI's processes.
#pragma once

#include <functional>

#include <shardstep/comm/communicator.hpp>

#include "settings.hpp"

namespace train_gpt {

using rank_work = std::function<void(shardstep::communicator_ref)>;

/// Calls `prepare` once in each process, with the number of ranks filled in, and has each of that
/// process's ranks do what it returns.
void launch(const settings& asked, const std::function<rank_work(const settings&)>& prepare);

}  // namespace train_gpt
