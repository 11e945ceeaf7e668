// Trains or fine-tunes a GPT-2 through shardstep. trainer.cpp has the loop, sharded_gpt.cpp the
// calls to the optimizer, and checkpoints.cpp those that save and resume.
#include <algorithm>
#include <cstdio>
#include <exception>
#include <iostream>
#include <new>
#include <string_view>
#include <vector>

#include "flags.hpp"
#include "settings.hpp"
#include "trainer.hpp"

namespace {

constexpr int failed = 1;
constexpr int bad_flags = 2;

bool cpu_runs_the_model() {
#ifdef TRAIN_GPT_AVX2
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
  return true;
#endif
}

int report(int status, const char* message) {
  std::fprintf(stderr, "train_gpt: %s\n", message);
  return status;
}

}  // namespace

int main(int argc, char** argv) {
  // This comes first, because the linker may take any inline function from the AVX2 file.
  if (!cpu_runs_the_model()) {
    return report(failed,
                  "this build's model needs AVX2 and FMA, which this CPU lacks; "
                  "build again with -DTRAIN_GPT_AVX2=OFF");
  }
  try {
    const std::vector<std::string_view> arguments(argv + std::min(argc, 1), argv + argc);
    if (std::ranges::any_of(arguments,
                            [](auto word) { return word == "--help" || word == "-h"; })) {
      std::cout << train_gpt::help_text();
    } else {
      train_gpt::train(train_gpt::parse_settings(arguments));
    }
    return 0;
  } catch (const cli::flag_error& error) {
    return report(bad_flags, error.what());
  } catch (const std::bad_alloc&) {
    return report(failed, "out of memory; use a smaller --batch, --context, --width or --layers");
  } catch (const std::exception& error) {
    return report(failed, error.what());
  }
}
