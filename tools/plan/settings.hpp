// The optimizer that the flags and the config describe together.
#pragma once

#include <shardstep/deepspeed/grouped_config.hpp>

#include "question.hpp"

namespace plan {

/// Only what affects memory is read. Flags that were given win; the others stand in for "auto".
ss::deepspeed::grouped_config settings_of(const question& asked);

}  // namespace plan
