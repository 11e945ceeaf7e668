// The tokenised examples that prepare.py writes, one on each line. An example is a conversation,
// {"input_ids": [...], "labels": [...]}, or a pair of those, {"chosen": ..., "rejected": ...}.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <fstream>
#include <span>
#include <string>
#include <vector>

#include <torch/torch.h>

#include "json_file.hpp"

namespace finetune {

/// The label of a token that the model is not to learn, such as one of the prompt.
constexpr std::int64_t no_label = -100;

/// Each input goes with the label of the token after it. One sequence is a row, and several are a
/// matrix.
struct sequences {
  torch::Tensor inputs;
  torch::Tensor labels;
};

/// One sequence, or the chosen one and then the rejected one.
using example = std::vector<sequences>;

inline sequences parse_sequence(const json& record, std::int64_t vocabulary) {
  const std::vector<std::int64_t> ids = record.at("input_ids");
  const std::vector<std::int64_t> labels = record.at("labels");
  const auto is_token = [&](std::int64_t id) { return id >= 0 && id < vocabulary; };
  const auto is_label = [&](std::int64_t id) { return is_token(id) || id == no_label; };
  if (!std::ranges::all_of(ids, is_token) || !std::ranges::all_of(labels, is_label)) {
    fail("a token is not among the model's ", vocabulary);
  }
  if (ids.size() != labels.size()) {
    fail("input_ids and labels differ in length");
  }
  if (labels.empty() || std::none_of(labels.begin() + 1, labels.end(), is_token)) {
    fail("no token after the first has a label");
  }
  return {torch::tensor(ids).slice(0, 0, -1), torch::tensor(labels).slice(0, 1)};
}

/// The padding goes on the right, where causal attention hides it without a mask.
inline sequences collate(std::span<const example> examples) {
  std::vector<torch::Tensor> inputs;
  std::vector<torch::Tensor> labels;
  for (const example& each : examples) {
    for (const sequences& row : each) {
      inputs.push_back(row.inputs);
      labels.push_back(row.labels);
    }
  }
  return {torch::pad_sequence(inputs, /*batch_first=*/true, /*padding_value=*/0),
          torch::pad_sequence(labels, /*batch_first=*/true, /*padding_value=*/no_label)};
}

class dataset {
 public:
  dataset(const fs::path& path, std::int64_t vocabulary) {
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) {
      try {
        add(json::parse(line), vocabulary);
      } catch (const std::exception& fault) {
        fail(path.string(), ":", size() + 1, ": ", fault.what(),
             "; make the file with prepare.py, for this model");
      }
      for (const unsigned char byte : line) {
        digest_ = (digest_ ^ byte) * 0x100'0000'01b3U;  // FNV-1a
      }
    }
    if (examples_.empty()) {
      fail("cannot read any example from ", path, "; give --data a file that prepare.py wrote");
    }
  }

  [[nodiscard]] std::int64_t size() const { return std::ssize(examples_); }
  [[nodiscard]] bool has_pairs() const { return examples_.front().size() == 2; }
  [[nodiscard]] std::uint64_t digest() const { return digest_; }

  /// The examples repeat in the file's order without end, so one number is a place in the data.
  [[nodiscard]] std::vector<example> take(std::int64_t first, std::int64_t count) const {
    std::vector<example> taken;
    for (std::int64_t place = first; place < first + count; ++place) {
      taken.push_back(examples_[static_cast<std::size_t>(place % size())]);
    }
    return taken;
  }

 private:
  void add(const json& record, std::int64_t vocabulary) {
    const bool is_pair = record.contains("chosen");
    if (!examples_.empty() && is_pair != has_pairs()) {
      fail("conversations and pairs are mixed");
    }
    examples_.push_back(is_pair ? example{parse_sequence(record.at("chosen"), vocabulary),
                                          parse_sequence(record.at("rejected"), vocabulary)}
                                : example{parse_sequence(record, vocabulary)});
  }

  std::vector<example> examples_;
  std::uint64_t digest_ = 0xcbf2'9ce4'8422'2325U;
};

}  // namespace finetune
