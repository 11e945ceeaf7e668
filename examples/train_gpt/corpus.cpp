#include "corpus.hpp"

#include <algorithm>
#include <array>
#include <cerrno>
#include <fstream>
#include <stdexcept>
#include <system_error>
#include <utility>

#include "random.hpp"

namespace train_gpt {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t parts = 10;  // The last part is held back.
constexpr std::size_t most_validation_sequences = 512;

void append_sequence(batch& to, const token_sequence& text, std::size_t start) {
  for (std::size_t i = start; i < start + to.length; ++i) {
    to.inputs.push_back(text[i]);
    to.targets.push_back(text[i + 1]);
  }
}

[[noreturn]] void refuse_file(const fs::path& file, const std::string& cause) {
  throw std::runtime_error("cannot read the data file '" + file.string() + "': " + cause +
                           "; give --data a readable text file");
}

void append_file(std::string& text, const fs::path& file) {
  std::error_code error;
  const fs::file_status status = fs::status(file, error);
  if (error) {
    refuse_file(file, error.message());
  }
  if (!fs::is_regular_file(status) && !fs::is_fifo(status)) {  // A device may never end.
    refuse_file(file, fs::is_directory(status) ? "it is a directory" : "it is not a file or pipe");
  }
  std::ifstream stream(file, std::ios::binary);
  std::array<char, 16384> chunk{};
  while (stream) {
    stream.read(chunk.data(), chunk.size());
    text.append(chunk.data(), static_cast<std::size_t>(stream.gcount()));
  }
  if (!stream.eof()) {
    refuse_file(file, std::generic_category().message(errno));
  }
}

}  // namespace

corpus::corpus(std::string contents, std::string_view source, std::size_t length,
               std::size_t vocabulary)
    : tokens_(std::move(contents), source, vocabulary), length_(length) {
  if (const std::size_t needed = parts * (length + 1); tokens_.size() < needed) {
    throw std::runtime_error("the data in '" + std::string(source) + "' is too short: it has " +
                             std::to_string(tokens_.size()) + " " + tokens_.unit() +
                             ", and --context " + std::to_string(length) + " needs at least " +
                             std::to_string(needed) + "; use a longer text or a smaller --context");
  }
}

std::size_t corpus::validation_size() const { return tokens_.size() / parts; }

std::vector<token> corpus::prompt() const {
  batch first{.inputs = {}, .targets = {}, .length = length_};
  append_sequence(first, tokens_, training_size());
  return first.inputs;
}

batch corpus::training_batch(std::uint64_t seed, std::uint64_t step, std::size_t first,
                             std::size_t count) const {
  batch result{.inputs = {}, .targets = {}, .length = length_};
  for (std::size_t sequence = first; sequence < first + count; ++sequence) {
    const std::uint64_t bits = random_bits(seed, purpose::batch_position, step, sequence);
    append_sequence(result, tokens_, bits % (training_size() - length_));
  }
  return result;
}

std::vector<batch> corpus::validation_batches(std::size_t batch_size) const {
  const std::size_t inputs = validation_size() - 1;
  const std::size_t sequences = std::min(inputs / length_, most_validation_sequences);
  const std::size_t stride = inputs / sequences;
  std::vector<batch> batches;
  for (std::size_t sequence = 0; sequence < sequences; ++sequence) {
    if (sequence % batch_size == 0) {
      batches.push_back({.inputs = {}, .targets = {}, .length = length_});
    }
    append_sequence(batches.back(), tokens_, training_size() + (sequence * stride));
  }
  return batches;
}

std::vector<fs::path> headers_in(const fs::path& directory) {
  std::error_code error;
  const fs::recursive_directory_iterator entries(directory, error);
  if (error) {
    throw std::runtime_error("cannot list the default data in '" + directory.string() +
                             "': " + error.message() + "; give --data a text file");
  }
  std::vector<fs::path> headers;
  for (const fs::directory_entry& entry : entries) {
    if (entry.is_regular_file() && entry.path().extension() == ".hpp") {
      headers.push_back(entry.path());
    }
  }
  std::ranges::sort(headers);
  return headers;
}

std::string read_files(const std::vector<fs::path>& files) {
  std::string text;
  for (const fs::path& file : files) {
    append_file(text, file);
  }
  return text;
}

}  // namespace train_gpt
