// Fine-tunes a Llama or a Qwen3 from Hugging Face under ZeRO: in full or with LoRA, on
// conversations or, with DPO, on preferences. Read model.hpp first, and then trainer.hpp.

#include <algorithm>
#include <csignal>
#include <exception>
#include <iostream>
#include <string_view>
#include <vector>

#include <shardstep/comm/threads.hpp>
#include <shardstep/mpi.hpp>

#include "settings.hpp"
#include "trainer.hpp"

namespace finetune {
namespace {

void launch(const settings& run) {
  for (const int number : {SIGINT, SIGTERM}) {
    std::signal(number, [](int /*number*/) { asked_to_stop = true; });
  }
  // Ctrl-C also ends a `tee` that we print to, which must not end us before the save.
  std::signal(SIGPIPE, SIG_IGN);
  // Left alone, libtorch would give each rank all of the host's cores.
  at::set_num_threads(ss::cpu<>{}.shared_by(run.ranks).threads);

  const auto work = [&](ss::communicator_ref ranks) { trainer(run, ranks).train(); };
  if (run.mpi) {
    ss::run_mpi(work);
  } else {
    ss::run_ranks(run.ranks, work);
  }
}

}  // namespace
}  // namespace finetune

int main(int argc, char** argv) {
  try {
    const std::vector<std::string_view> arguments(argv + std::min(argc, 1), argv + argc);
    if (std::ranges::find(arguments, "--help") != arguments.end()) {
      finetune::settings defaults;
      std::cout << cli::describe_flags("finetune", "Fine-tunes a Llama or a Qwen3 under ZeRO.",
                                       finetune::flags_of(defaults));
    } else {
      finetune::launch(finetune::parse_settings(arguments));
    }
    return 0;
  } catch (const cli::flag_error& error) {
    std::cerr << "finetune: " << error.what() << '\n';
    return 2;
  } catch (const std::exception& error) {
    std::cerr << "finetune: " << error.what() << '\n';
    return 1;
  }
}
