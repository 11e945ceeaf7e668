// Runs the real train_gpt in a temporary directory, and reads back what it wrote.
#pragma once

#include <chrono>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace train_gpt::testing {

/// A line of the log: each key, with its value's JSON text.
using record = std::map<std::string, std::string>;

struct training_run {
  std::string output;
  std::vector<record> steps;
  record last;

  [[nodiscard]] std::vector<double> column(const std::string& key) const;
  [[nodiscard]] const std::string& hash() const { return last.at("weights_hash"); }
};

struct outcome {
  int status = 0;
  std::string output;
  std::string errors;
};

/// A working directory that starts with one file, text.txt.
class workspace {
 public:
  /// An odd width, so that shards and vector loops have ragged ends.
  static constexpr const char* tiny =
      "--layers 2 --width 15 --heads 3 --context 8 --batch 2 --sample 0 --steps 4";

  explicit workspace(std::string first_flags = tiny);
  workspace(const workspace&) = delete;
  workspace(workspace&&) = delete;
  workspace& operator=(const workspace&) = delete;
  workspace& operator=(workspace&&) = delete;
  ~workspace();

  /// Runs with `first_flags` and then `flags`, which the shell splits and which may override them.
  [[nodiscard]] outcome run(const std::string& flags) const;

  /// The same, but sends the program a signal `delay` after the file `ready` has `lines` lines. If
  /// the signal ends it, the status is the signal's number, negated.
  [[nodiscard]] outcome interrupt(const std::string& flags, int signal, const std::string& ready,
                                  int lines, std::chrono::microseconds delay) const;

  /// `run` on text.txt, with a log. Throws unless the run succeeds.
  [[nodiscard]] training_run train(const std::string& flags) const;

  void write(const std::string& name, std::string_view contents) const;
  [[nodiscard]] std::string read(const std::string& name) const;
  [[nodiscard]] const std::filesystem::path& path() const { return directory_; }

 private:
  [[nodiscard]] std::string command_for(const std::string& flags) const;

  std::filesystem::path directory_;
  std::string first_flags_;
};

inline bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

}  // namespace train_gpt::testing
