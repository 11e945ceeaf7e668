// JSON files, with errors that name the file and the key.
#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>

#include <nlohmann/json.hpp>

#include "fail.hpp"

namespace finetune {

namespace fs = std::filesystem;
using json = nlohmann::json;

/// The settings in a file such as config.json. A key that is null counts as missing.
struct json_file {
  fs::path path;
  json values = json::parse(std::ifstream(path), nullptr, /*allow_exceptions=*/false);

  /// `advice` says what to do if the file is not there.
  static json_file read(const fs::path& path, const std::string& advice) {
    if (!fs::is_regular_file(path)) {
      fail("there is no file ", path, "; ", advice);
    }
    json_file file{path};
    if (!file.values.is_object()) {
      fail("cannot read a JSON object from ", path, "; ", advice);
    }
    return file;
  }

  /// A key such as "rope_scaling/factor" reaches into an object.
  [[nodiscard]] json find(const std::string& key, const json& fallback = {}) const {
    const json::json_pointer place("/" + key);
    return values.contains(place) && !values.at(place).is_null() ? values.at(place) : fallback;
  }

  [[noreturn]] void refuse(const std::string& key, const std::string& reason) const {
    const std::string state = find(key).is_null() ? "missing" : find(key).dump();
    fail(path.string(), ": ", key, " is ", state, "; ", reason);
  }

  /// For a setting of which only one value is implemented.
  void expect(const std::string& key, const json& implemented) const {
    if (find(key, implemented) != implemented) {
      refuse(key, "only " + implemented.dump() + " is implemented");
    }
  }

  [[nodiscard]] std::int64_t count(const std::string& key, const json& fallback = {}) const {
    const json value = find(key, fallback);
    if (!value.is_number_integer() || value < 1 || value > 1'000'000'000) {
      refuse(key, "it must be a whole number from 1 to a billion");
    }
    return value;
  }

  [[nodiscard]] double positive(const std::string& key, const json& fallback = {}) const {
    const json value = find(key, fallback);
    if (!value.is_number() || value <= 0) {
      refuse(key, "it must be a number above 0");
    }
    return value;
  }

  [[nodiscard]] bool is_on(const std::string& key) const {
    const json value = find(key, false);
    if (!value.is_boolean()) {
      refuse(key, "it must be true or false");
    }
    return value;
  }
};

inline void write_json(const fs::path& path, const json& values) {
  if (!(std::ofstream(path) << values.dump(2) << '\n' << std::flush)) {
    fail("cannot write ", path, "; is the disk full?");
  }
}

}  // namespace finetune
