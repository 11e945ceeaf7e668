// Bad input to the real program: an error that names the value, and no file changed.
#include <filesystem>
#include <string>

#include "program.hpp"
#include "refusals.hpp"
#include "support/catch.hpp"

namespace train_gpt::testing {
namespace {

TEST_CASE("bad flags are refused", "[train_gpt]") {
  check_refused(workspace(), 2,
                {{"--stpes 5", "unknown flag '--stpes'; --help lists the flags"},
                 {"--optimiser=lion", "unknown flag '--optimiser'; --help lists the flags"},
                 {"-ranks 2", "unknown flag '-ranks'; --help lists the flags"},
                 {"--frobnicate", "unknown flag '--frobnicate'; --help lists the flags"},
                 {"book.txt", "unexpected argument 'book.txt'"},
                 {"--steps", "--steps needs a whole number from 1 to 1000000000, but has no value"},
                 {"--log --steps 5", "--log needs a file name, but has no value"},
                 {"--data=", "--data needs a file name, not ''"},
                 {"--save= saves", "--save needs a folder, not ''"},
                 {"--save --no-overlap", "--save needs a folder, but has no value"},
                 {"--no-overlap=true", "--no-overlap takes no value"},
                 {"--", "unknown flag '--'"},
                 {"--steps 0x10", "not '0x10'"},
                 {"--steps 0 --steps 1", "not '0'"},
                 {"--steps 0", "not '0'"},
                 {"--steps 1e3", "not '1e3'"},
                 {"--seed -1", "not '-1'"},
                 {"--seed 18446744073709551616", "not '18446744073709551616'"},
                 {"--ranks 0", "--ranks needs a whole number from 1 to 1024, not '0'"},
                 {"--threads -1", "not '-1'"},
                 {"--accumulate 0", "not '0'"},
                 {"--zero 4", "--zero needs a whole number from 0 to 3, not '4'"},
                 {"--optimizer soap", "--optimizer needs one of adamw|adam|lion|adagrad|sgd|"},
                 {"--precision fp8", "not 'fp8'"},
                 {"--offload nvme --zero 0", "needs --zero 1, 2 or 3"},
                 {"--memory-budget lots", "--memory-budget: 'lots' is not a size"},
                 {"--isa sse2", "not 'sse2'"},
                 {"--lr -0.1", "not '-0.1'"},
                 {"--lr nan", "not 'nan'"},
                 {"--timeout 0", "not '0'"},
                 {"--timeout 5s", "not '5s'"},
                 {"--width 16", "--heads 3 does not divide --width 16"}});
}

TEST_CASE("unusable data is refused", "[train_gpt]") {
  const workspace here;
  here.write("empty.txt", "");
  here.write("short.txt", std::string(89, 'x'));
  std::filesystem::create_directory(here.path() / "folder");
  check_refused(here, 1,
                {{"--data missing.txt", "'missing.txt': No such file or directory"},
                 {"--data folder", "'folder': it is a directory"},
                 {"--data empty.txt", "'empty.txt' is too short: it has 0 bytes"},
                 {"--data short.txt", "it has 89 bytes, and --context 8 needs at least 90"}});

  here.write("enough.txt", std::string(90, 'x'));
  CHECK(here.train("--data enough.txt --ranks 3").last.at("val_loss") != "null");
}

TEST_CASE("a log that cannot be written, or is the data, is refused", "[train_gpt]") {
  const workspace here;
  std::filesystem::create_symlink("text.txt", here.path() / "symbolic");
  std::filesystem::create_hard_link(here.path() / "text.txt", here.path() / "hard");
  check_refused(here, 1,
                {{"--log missing/log", "log 'missing/log': No such file or directory"},
                 {"--log .", "log '.': Is a directory"},
                 {"--log ./text.txt", "--log './text.txt' would overwrite the data"},
                 {"--log symbolic", "would overwrite the data"},
                 {"--log hard", "would overwrite the data"}});
}

TEST_CASE("an instruction set that the CPU lacks is refused", "[train_gpt]") {
#ifdef __aarch64__
  const std::string foreign = "avx2";
#else
  const std::string foreign = "neon";
#endif
  check_refused(workspace(), 1, {{"--isa " + foreign, foreign}});
}

}  // namespace
}  // namespace train_gpt::testing
