#include "program.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <system_error>
#include <thread>
#include <utility>

namespace train_gpt::testing {
namespace {

/// Splits `{"key": value, "key": value}`.
record parse_record(const std::string& line) {
  if (!line.starts_with('{') || !line.ends_with('}')) {
    throw std::runtime_error("not an object: " + line);
  }
  record fields;
  std::istringstream stream(line.substr(1, line.size() - 2) + ',');
  for (std::string key, value; stream >> key >> value;) {
    if (!key.starts_with('"') || !key.ends_with("\":") || !value.ends_with(',')) {
      throw std::runtime_error("not a list of keys and values: " + line);
    }
    fields[key.substr(1, key.size() - 3)] = value.substr(0, value.size() - 1);
  }
  return fields;
}

std::filesystem::path make_temporary_directory() {
  std::string name = (std::filesystem::temp_directory_path() / "train_gpt-XXXXXX").string();
  if (mkdtemp(name.data()) == nullptr) {
    throw std::runtime_error("cannot create " + name);
  }
  return name;
}

}  // namespace

std::vector<double> training_run::column(const std::string& key) const {
  std::vector<double> values;
  values.reserve(steps.size());
  for (const record& step : steps) {
    values.push_back(std::stod(step.at(key)));
  }
  return values;
}

workspace::workspace(std::string first_flags)
    : directory_(make_temporary_directory()), first_flags_(std::move(first_flags)) {
  std::ostringstream text;
  for (int n = 1; n <= 100; ++n) {
    text << "the square of " << n << " is " << n * n << ".\n";
  }
  write("text.txt", text.str());
}

workspace::~workspace() {
  std::error_code ignored;
  std::filesystem::remove_all(directory_, ignored);
}

std::string workspace::command_for(const std::string& flags) const {
  return "cd '" + directory_.string() + "' && exec " TRAIN_GPT_COMMAND " " + first_flags_ + ' ' +
         flags + " >stdout 2>stderr";
}

outcome workspace::interrupt(const std::string& flags, int signal, const std::string& ready,
                             int lines, std::chrono::microseconds delay) const {
  const std::string command = command_for(flags);
  const pid_t child = fork();
  if (child < 0) {
    throw std::runtime_error("cannot start " + command);
  }
  if (child == 0) {
    execl("/bin/sh", "sh", "-c", command.c_str(), nullptr);
    _exit(127);
  }
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    if (std::ranges::count(read(ready), '\n') >= lines) {
      std::this_thread::sleep_for(delay);
      kill(child, signal);
      waitpid(child, &status, 0);
      break;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds{1});
  }
  return {.status = WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status),
          .output = read("stdout"),
          .errors = read("stderr")};
}

outcome workspace::run(const std::string& flags) const {
  const std::string command = command_for(flags);
  // NOLINTNEXTLINE(cert-env33-c,concurrency-mt-unsafe): the tests have one thread and fixed flags.
  const int status = std::system(command.c_str());
  if (!WIFEXITED(status)) {
    throw std::runtime_error("killed by a signal: " + command + '\n' + read("stderr"));
  }
  return {.status = WEXITSTATUS(status), .output = read("stdout"), .errors = read("stderr")};
}

training_run workspace::train(const std::string& flags) const {
  const outcome result = run("--data text.txt --log log.jsonl " + flags);
  if (result.status != 0) {
    throw std::runtime_error("failed with " + flags + ": " + result.errors);
  }
  training_run trained{.output = result.output, .steps = {}, .last = {}};
  std::istringstream log(read("log.jsonl"));
  for (std::string line; std::getline(log, line);) {
    trained.steps.push_back(parse_record(line));
  }
  trained.last = trained.steps.at(trained.steps.size() - 1);
  trained.steps.pop_back();
  return trained;
}

void workspace::write(const std::string& name, std::string_view contents) const {
  std::ofstream(directory_ / name, std::ios::binary) << contents;
}

std::string workspace::read(const std::string& name) const {
  std::ostringstream contents;
  contents << std::ifstream(directory_ / name, std::ios::binary).rdbuf();
  return contents.str();
}

}  // namespace train_gpt::testing
