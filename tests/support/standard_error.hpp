#pragma once

#include <exception>
#include <fstream>
#include <functional>
#include <iterator>
#include <string>

#include <fcntl.h>
#include <unistd.h>

#include "support/scratch_folder.hpp"

namespace test {

/// All that `work` prints to standard error.
inline std::string standard_error_of(const std::function<void()>& work) {
  const scratch_folder folder;
  const std::string path = folder.path() + "/errors";
  const int usual = dup(STDERR_FILENO);
  const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
  dup2(file, STDERR_FILENO);
  close(file);
  std::exception_ptr thrown;
  try {
    work();
  } catch (...) {
    thrown = std::current_exception();
  }
  dup2(usual, STDERR_FILENO);
  close(usual);
  if (thrown) {
    std::rethrow_exception(thrown);
  }
  std::ifstream text(path);
  return {std::istreambuf_iterator<char>(text), {}};
}

}  // namespace test
