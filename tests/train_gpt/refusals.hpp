#pragma once

#include <string>
#include <utility>
#include <vector>

#include "program.hpp"
#include "support/catch.hpp"

namespace train_gpt::testing {

using refusals = std::vector<std::pair<std::string, std::string>>;

/// Each set of flags must exit with `status`, give its message and leave the files as they were.
inline void check_refused(const workspace& here, int status, const refusals& cases) {
  const std::string text = here.read("text.txt");
  here.write("old.jsonl", "an earlier run\n");
  for (const auto& [flags, message] : cases) {
    const outcome result = here.run("--data text.txt --log old.jsonl " + flags);
    CAPTURE(flags, message, result.errors);
    CHECK(result.status == status);
    CHECK(contains(result.errors, message));
    CHECK(result.output.empty());
    CHECK(here.read("old.jsonl") == "an earlier run\n");
    CHECK(here.read("text.txt") == text);
  }
}

}  // namespace train_gpt::testing
