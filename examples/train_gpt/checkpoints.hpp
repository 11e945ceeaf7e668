// --model's weights, --save, --resume and --export. All but the first function are collective.
#pragma once

#include <cstdint>
#include <iosfwd>

#include <shardstep/shardstep.hpp>

#include "corpus.hpp"
#include "recipe.hpp"
#include "settings.hpp"
#include "sharded_gpt.hpp"

namespace train_gpt {

/// Makes the folders that the run will write to, so that a bad path fails now and not hours later.
/// Returns the settings to run with, which never remove the checkpoints of another run.
settings prepare_outputs(settings run);

void load_model(sharded_gpt& model, const settings& run);

/// `done` counts the steps that overflowed too, as the batches and the schedule do.
void save(shardstep::any_optimizer<>& optimizer, const settings& run, const recipe& chosen,
          const corpus& data, std::uint64_t done);

/// Waits for a save that is in the background, and throws if it failed.
void finish_saving(shardstep::any_optimizer<>& optimizer);

/// Returns the `done` of the latest good checkpoint, or 0 if there is no checkpoint yet.
std::uint64_t resume(shardstep::any_optimizer<>& optimizer, const settings& run,
                     const recipe& chosen, const corpus& data, std::ostream& out);

void export_model(shardstep::any_optimizer<>& optimizer, const settings& run,
                  shardstep::communicator_ref ranks);

}  // namespace train_gpt
