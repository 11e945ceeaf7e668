#include <cstddef>
#include <fstream>
#include <string>
#include <string_view>

#include "config/reading.hpp"
#include "support/scratch_folder.hpp"

namespace {

constexpr std::string_view clean = R"({
  "optimizer": {"type": "Lion", "params": {"lr": 0.0002, "betas": [0.5, 0.75]}},
  "fp16": {"enabled": true},
  "zero_optimization": {
    "stage": 2,
    "reduce_bucket_size": 200000000,
    "offload_optimizer": {"device": "nvme", "nvme_path": "/d\u00e9/\u20ac\ud83d\ude00"}
  }
})";

void check_same_as_clean(std::string_view text) {
  CAPTURE(text);
  const ds::config config = test::read(text);
  CHECK(test::text_of(config.rule) == "lion lr=2e-04 beta1=0.5 beta2=0.75 weight_decay=0");
  CHECK(config.precision == ss::precision_id::mixed_fp16);
  CHECK(config.stage.number() == 2);
  CHECK(config.options.reduce_buffer_bytes == 400'000'000);
  CHECK(config.options.offload.states == ss::tier::disk);
  CHECK(config.options.offload.folder == "/dé/€😀");
  CHECK(test::notes_of(config).empty());
}

template <class Text>
Text with_line_ends(const Text& text, const Text& end) {
  Text changed;
  for (const auto letter : text) {
    changed += letter == '\n' ? end : Text(1, letter);
  }
  return changed;
}

std::string as_utf16(std::u16string_view text, bool big_endian) {
  std::string bytes;
  for (const char16_t unit : text) {
    bytes += static_cast<char>(big_endian ? unit / 256 : unit % 256);
    bytes += static_cast<char>(big_endian ? unit % 256 : unit / 256);
  }
  return bytes;
}

std::string folder_written_as(const std::string& value) {
  return test::read("zero_optimization: {stage: 1, offload_optimizer: {\n  nvme_path: " + value +
                    "\n  device: nvme}}")
      .options.offload.folder;
}

}  // namespace

TEST_CASE("a config as people write it means what the clean one does") {
  check_same_as_clean(clean);
  check_same_as_clean(R"(// comments of each kind, trailing and missing commas
    {
      "optimizer": {"type": "LION", /* "x": 1,
        */ "params": {"lr": 2E-4# rate
        "betas": [.5, +0.75,],},}
      "fp16": {"enabled": True, },  # } "
      "zero_optimization" : {
        "stage": 2.0// two
        "reduce_bucket_size": 2e8 "offload_optimizer": {"device": "NVMe" "nvme_path": "\/dé/€😀"},
        "offload_param": null,
      },
    } // the end)");
  check_same_as_clean(R"(
    optimizer: {
      type: lion, // without quotes or outer braces
      params: {lr: "0.0002", betas: [
        0.5
        0.75
      ]}
    }
    fp16: TRUE
    zero_optimization: {stage: "2", reduce_bucket_size: 2e+8, offload_optimizer: {
      device: nvme,
      nvme_path: /dé/€😀
    }})");
  check_same_as_clean(
      "{'optimizer': {'type': 'Lion', 'params': {'lr': 0.0002, 'betas': [0.5, 0.75]}}, 'bf16': "
      "None,\xc2\xa0'fp16': {'enabled': True}, 'zero_optimization': {'stage': 2, "
      "'reduce_bucket_size': 200000000.0, 'offload_optimizer': {'device': 'nvme', 'nvme_path': "
      "'/dé/€😀'}}} # a Python dict, and Latin-1: \xe9");
}

TEST_CASE("a config may have any editor's encoding and line ends") {
  const std::string text = "// first\n" + std::string{clean};
  check_same_as_clean("\xef\xbb\xbf" + with_line_ends<std::string>(text, "\r\n"));
  check_same_as_clean(with_line_ends<std::string>(text, "\r"));

  std::u16string wide(text.begin(), text.end());
  wide.replace(wide.find(u"/d"), 27, u"/dé/€😀");
  wide = with_line_ends<std::u16string>(wide, u"\r\n");
  for (const bool big_endian : {false, true}) {
    check_same_as_clean(as_utf16(wide, big_endian));
    check_same_as_clean(as_utf16(u"\ufeff" + wide, big_endian));
    test::check_refused(as_utf16(u"\ufeff{\r\n\r\nfp16: 7}", big_endian), "ds.json:3: fp16: ");
  }
}

TEST_CASE("UTF-16 with a lone surrogate or an odd last byte is still read") {
  const bool big_endian = GENERATE(false, true);
  const std::u16string start =
      u"zero_optimization: {stage: 1, offload_optimizer: {device: nvme, nvme_path: '";
  const std::u16string broken{0xdc00, u'a', 0xd800, 0xd83d, 0xde00, 0xd800};
  const std::string bytes = as_utf16(start + broken + u"'}} #" + broken, big_endian);
  for (const std::string& text : {bytes, bytes + "x"}) {
    CHECK(test::read(text).options.offload.folder == "\ufffda\ufffd😀\ufffd");
  }
}

TEST_CASE("a string without quotes keeps all but a trailing comma or comment") {
  CHECK(folder_written_as("/a b/c#1//d  ") == "/a b/c#1//d");
  CHECK(folder_written_as("/a,b, c,") == "/a,b, c");
  CHECK(folder_written_as("/a, # why") == "/a");
  CHECK(folder_written_as("/a\t/* why */,") == "/a");
  CHECK(folder_written_as("${SCRATCH}/[a,b]") == "${SCRATCH}/[a,b]");
  CHECK(folder_written_as("{{ folder }},") == "{{ folder }}");
  CHECK(folder_written_as("1/2") == "1/2");
  CHECK(folder_written_as("'''\n  /a \"b\"\n  '''") == "/a \"b\"");
  CHECK(folder_written_as(R"("\\\t\"'\ud800x")") == "\\\t\"'\xef\xbf\xbdx");
}

TEST_CASE("a syntax error gives the file, the line and the key") {
  using test::check_refused;
  check_refused("{\nfp16: {\nenabled: true\nenabled: false}}",
                "ds.json:4: fp16.enabled: this key is also on line 3");
  check_refused("{\nfp16: {\nenabled: true\n", "ds.json:2: fp16: what starts here is never closed");
  check_refused("{\na: [1,\n2", "ds.json:2: a: what starts here is never closed; add its ]");
  check_refused("{\n/* a\n}", "ds.json:2: what starts here is never closed; add its */");
  check_refused("{\n\"a\": \"b,\n\"c\": 1}", "ds.json:2: a: a string is never closed");
  check_refused("{\n\"a\" 1}", "ds.json:2: a: expected ':' after the key, not '1}'");
  check_refused("{\n\"a\": ,\n}", "ds.json:2: a: expected a value, not ','");
  check_refused("{a: 1,,}", "ds.json:1: expected a key, not ',}'");
  check_refused("{“fp16”: true}", "check the brackets, commas and quotes");
  check_refused("{a: {}}\n}", "ds.json:2: the config has ended before '}'");
  check_refused(R"({a: "C:\data"})", "ds.json:1: a: a bad escape");
  check_refused(R"({a: "\u0000"})", "a bad escape");
  check_refused("[1]", "expected a key");
  check_refused(" // nothing\n", "the file is empty");
  check_refused(std::string_view{"PK\3\n\0", 5}, "ds.json:2: this is not text");
}

TEST_CASE("a config that is cut short anywhere is refused") {
  for (std::size_t size = 0; size < clean.size(); ++size) {
    test::check_refused(clean.substr(0, size), "shardstep: ds.json:");
  }
}

TEST_CASE("size, nesting and the number of values are limited") {
  const auto nested = [](std::size_t depth) {
    return "a: " + std::string(depth, '[') + std::string(depth, ']');
  };
  CHECK(test::read(nested(32)).notes.size() == 1);
  test::check_refused(nested(33), "nested 32 deep");
  test::check_refused(nested(100'000), "nested 32 deep");

  std::string list = "a: [";
  for (int i = 1; i < 10'000; ++i) {
    list += "0,";
  }
  CHECK(test::read(list + "]").notes.size() == 1);
  test::check_refused(list + "0]", "at most 10000 values");

  const test::scratch_folder folder;
  const std::string path = folder.path() + "/large.json";
  std::ofstream(path) << "fp16: true #" << std::string((1U << 20U) - 12, ' ');
  CHECK(ds::read_config(path).precision == ss::precision_id::mixed_fp16);
  std::ofstream(path, std::ios::app) << ' ';
  CHECK_THAT(test::refusal([&] { static_cast<void>(ds::read_config(path)); }),
             test::contains(path + ": the file is larger than 1 MiB"));
}

TEST_CASE("a file that cannot be read is an io_error") {
  const test::scratch_folder folder;
  for (const std::string& path : {folder.path(), folder.path() + "/none.json"}) {
    CHECK_THAT(test::refusal<ss::io_error>([&] { static_cast<void>(ds::read_config(path)); }),
               test::contains("cannot read '" + path + "'"));
  }
}
