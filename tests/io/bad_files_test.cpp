// Files that are wrong, by accident or design, get a short refusal that names them.

#include <array>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include <sys/stat.h>

#include "io/alone.hpp"
#include "io/process_usage.hpp"

namespace test {
namespace {

std::string length_prefix(std::uint64_t length) {
  std::string bytes(sizeof length, '\0');
  std::memcpy(bytes.data(), &length, sizeof length);
  return bytes;
}

std::string safetensors(const std::string& header, std::size_t data_bytes = 8) {
  return length_prefix(header.size()) + header + std::string(data_bytes, '\0');
}

std::string entry(const std::string& name, const std::string& shape = "[2]",
                  const std::string& offsets = "[0,8]", const std::string& dtype = "F32") {
  return '"' + name + R"(":{"dtype":")" + dtype + R"(","shape":)" + shape + R"(,"data_offsets":)" +
         offsets + "}";
}

std::string repeated(const std::string& text, int times) {
  std::string all;
  for (int i = 0; i < times; ++i) {
    all += text;
  }
  return all;
}

job two_weights() { return job_with({{.name = "w", .shape = {2}}}); }

void check_refusal(const alone& here, const std::string& path, const std::string& cause) {
  const std::string message = refusal<ss::damaged_file_error>([&] { load_weights(*here, path); });
  CHECK_THAT(message, contains(cause) && contains(here.folder));
  CHECK(message.size() < 600);
  CHECK(here.self.snapshot().weights[0][1] == initial_weight({}, 1));
}

TEST_CASE("a safetensors file that is wrong is refused, with the cause") {
  const alone here(two_weights());
  const auto with = [](const std::string& entries, std::size_t data_bytes = 8) {
    return safetensors("{" + entries + "}", data_bytes);
  };
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "ends too soon"},
      {"version https://git-lfs", "no safetensors file"},
      {length_prefix(UINT64_MAX) + "{}", "no safetensors file"},
      {safetensors(R"({"w":)"), "not valid"},
      {safetensors("{\"" + std::string(50'000, 'x') + "\xff\":1}"), "not valid"},
      {safetensors("[]"), "is not an object"},
      {safetensors(repeated("[", 1'000'000)), "nested more than 16 deep"},
      {with(R"("__metadata__":)" + repeated(R"({"a":)", 100'000)), "nested more than 16 deep"},
      {with(entry("w", "[" + repeated("1,", 140'000) + "2]")), "more than 131072 values"},
      {with(R"("w":3)"), "'w' is not an object"},
      {with(R"("w":{"dtype":"F32","shape":[2]})"), "has no 'data_offsets'"},
      {with(entry("w", "[2]", "[0,8]"), 7), "offsets outside the 7 bytes"},
      {with(entry("w", "[2]", "[8,0]")), "offsets outside"},
      {with(entry("w", "[2]", "[0]")), "offsets outside"},
      {with(entry("w", "[2]", "[18446744073709551608,0]")), "whole number"},
      {with(entry("w", "[-2]")), "whole number"},
      {with(entry("w", "[2.0]")), "whole number"},
      {with(entry("w", "[4294967296,4294967296,2]")), "more than 2^56 elements"},
      {with(entry("w", "[3]")), "8 bytes for 3 elements"},
      {with(entry("w") + "," + entry("w")), "appears twice"},
      {with(entry("w") + "," + entry("v", "[1]", "[4,8]")), "overlap"},
      {with(entry("w"), 9), "no tensor has its data"}};
  for (const auto& [bytes, cause] : cases) {
    CAPTURE(bytes.substr(0, 200));
    write_file(here.at("bad"), bytes);
    check_refusal(here, here.at("bad"), cause);
  }

  write_file(here.at("huge"), length_prefix(std::uint64_t{1} << 32U));
  std::filesystem::resize_file(here.at("huge"), std::uint64_t{1} << 33U);
  check_refusal(here, here.at("huge"), "the limit is 32");
  REQUIRE(mkfifo(here.at("pipe").c_str(), 0600) == 0);
  check_refusal(here, here.at("pipe"), "not a regular file");
  check_refusal(here, here.at("absent"), "No such file");
  CHECK_THAT(refusal([&] { load_weights(*here, here.folder); }),
             contains("has no model.safetensors"));
}

TEST_CASE("a Git LFS pointer in place of any file says how to get the file") {
  const alone here(two_weights());
  const std::string pointer =
      "version https://git-lfs.github.com/spec/v1\noid sha256:" + std::string(64, 'a') +
      "\nsize 548105171\n";
  for (const char* name : {"model.safetensors", "index.json"}) {
    write_file(here.at(name), pointer);
    check_refusal(here, here.at(name), "run git lfs pull");
  }
  for (const char* name : {"/weights-00000.safetensors", "/manifest.json"}) {
    const std::string checkpoint = save(*here, here.folder);
    write_file(checkpoint + name, pointer);
    check_refusal(here, checkpoint, "run git lfs pull");
  }
  write_file(here.at("pytorch_model.bin"), "PK\x03\x04" + std::string(100, '\x08'));
  check_refusal(here, here.at("pytorch_model.bin"), "as torch.save writes");
}

TEST_CASE("JSON of the longest length is refused in bounded memory, whatever fills it") {
  if (!memory_is_measurable || !reset_peak_memory()) {
    WARN("skipped: the memory that a refusal takes, which cannot be measured here");
    return;
  }
  const alone here(two_weights());
  const auto filled = [](const char* start, char filler, const char* end) {
    return start + std::string((32U << 20U) - 32, filler) + end;
  };
  const auto check = [&](const char* name, const std::string& cause) {
    reset_peak_memory();
    const long before = process_status("VmRSS:");
    check_refusal(here, here.at(name), cause);
    CHECK(process_status("VmHWM:") - before < 100L * 1024);
  };
  const std::vector<std::tuple<const char*, char, const char*>> cases{
      {"{", '\n', "x"},
      {R"({"a\\\"":)", '\t', "x"},
      {R"({"a":")", 'a', "\x01"},
      {R"({"a":{"b":")", 'a', "\"x"},
      {R"({"a":)", '9', "}"}};
  for (const auto& [start, filler, end] : cases) {
    CAPTURE(start, filler);
    write_file(here.at("bad"), safetensors(filled(start, filler, end)));
    check("bad", "not valid");
  }
  write_file(here.at("long"),
             safetensors(R"({"__metadata__":{"a":")" + repeated(R"(\"\\)", 1 << 20) + "\"}," +
                         entry("w") + "}"));
  write_file(here.at("bad.json"), filled("{", '\r', "x"));
  check("bad.json", "not valid");
  CHECK(load_weights(*here, here.at("long")).missing.empty());
}

TEST_CASE("other types are refused only where they are wanted, and data need not be aligned") {
  const alone here(two_weights());
  const std::string file = here.at("model.safetensors");
  write_file(file, safetensors("{" + entry("w", "[2]", "[0,8]", "I32") + "}"));
  CHECK_THAT(refusal([&] { load_weights(*here, file); }), contains("not F32, BF16, F16 or F64"));

  const std::string header =
      "{" + entry("mask", "[1]", "[0,1]", "BOOL") + "," + entry("w", "[2]", "[1,5]", "BF16") + "}";
  write_file(file, safetensors(header, 0) + "\x01\xc0\x3f\x20\xc1");
  CHECK(load_weights(*here, file).unused == names{"mask"});
  CHECK(here.self.snapshot().weights[0] == std::vector{1.5F, -10.0F});
}

TEST_CASE("an index names only files of its own folder, which have what it says") {
  const alone here(two_weights());
  std::filesystem::create_directory(here.at("model"));
  write_file(here.at("outside"), safetensors("{" + entry("w") + "}"));
  write_file(here.at("model/other"), safetensors("{" + entry("v") + "}"));
  const auto set_file = [&](const std::string& file) {
    write_file(here.at("model/model.safetensors.index.json"),
               R"({"weight_map": {"w": ")" + file + R"("}})");
  };
  for (const std::string& file :
       names{"../outside", "a/../../outside", here.at("outside"), "", "other\\u0000"}) {
    set_file(file);
    check_refusal(here, here.at("model"), "no file of this folder");
  }
  set_file("other");
  check_refusal(here, here.at("model"), "it lacks 'w'");

  // Hugging Face's cache keeps every file as a link like this one.
  std::filesystem::create_symlink("../outside", here.at("model/link"));
  set_file("link");
  load_weights(*here, here.at("model"));
  CHECK(here.self.snapshot().weights[0] == std::vector{0.0F, 0.0F});
}

TEST_CASE("a manifest that is altered, or wrong under a right checksum, is refused") {
  const alone here(two_weights());
  const std::string path = save(*here, here.folder);
  const std::string sound = contents_of(path + "/manifest.json");
  for (std::size_t i = 0; i < sound.size(); ++i) {
    std::string altered = sound;
    altered[i] ^= 1;
    write_file(path + "/manifest.json", altered);
    CAPTURE(i);
    REQUIRE_THAT(refusal<ss::damaged_file_error>([&] { load(*here, path); }),
                 contains("manifest.json"));
  }

  const std::vector<std::array<std::string, 3>> forgeries{
      {"weights-00000", "../weights-00000", "does not list 'weights-00000.safetensors'"},
      {R"("parts": 1)", R"("parts": 0)", "for 0 parts"},
      {R"("parts": 1)", R"("parts": 4611686018427387904)", "lists 3 files"},
      {R"("states": 2)", R"("states": 4611686018427387904)", "lists 3 files"},
      {R"("checksum_bytes": 67108864)", R"("checksum_bytes": 1)", "a checksum for each stretch"},
      {R"("part_size":256)", R"("part_size":0)", "lies outside"},
      {R"("offset":0)", R"("offset":255)", "lies outside"},
      {R"("step": 0)", R"("step": -1)", "'step' of the manifest is not a whole number"},
      {R"("rounding_seed": ")", R"("rounding_seed": "g)", "hexadecimal"},
      {R"("tensors": {)", R"("tensor": {)", "has no 'tensors'"}};
  for (const auto& [old_text, new_text, cause] : forgeries) {
    write_file(path + "/manifest.json", sound);
    forge_manifest(path, old_text, new_text);
    check_refusal(here, path, cause);
  }
}

}  // namespace
}  // namespace test
