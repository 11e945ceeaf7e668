#pragma once

#include <sstream>
#include <stdexcept>

namespace finetune {

/// Throws an error whose message is the pieces joined. A path appears in quotes.
[[noreturn]] void fail(const auto&... pieces) {
  std::ostringstream message;
  (message << ... << pieces);
  throw std::runtime_error(message.str());
}

}  // namespace finetune
