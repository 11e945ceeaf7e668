#pragma once

#include "settings.hpp"

namespace train_gpt {

/// Does the whole run, reporting to standard output and to the log. The log is not touched until
/// everything else has been checked.
void train(const settings& flags);

}  // namespace train_gpt
