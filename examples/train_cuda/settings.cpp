#include "settings.hpp"

#include <vector>

#include "flags.hpp"

namespace train_cuda {
namespace {

using cli::file_name;
using cli::one_of;
using cli::real_number;
using cli::whole_number;

std::vector<cli::flag> flags_for(settings& s) {
  return {
      {"--steps", whole_number(s.steps, 1, 1'000'000'000), "steps to train for"},
      {"--layers", whole_number(s.layers, 1, 1024), "layers of the model"},
      {"--width", whole_number(s.width, 1, 65536), "inputs and outputs of each layer"},
      {"--batch", whole_number(s.batch, 1, 65536), "rows on each rank"},
      {"--lr", real_number(s.lr, "RATE", 0.0, 1.0), "AdamW's learning rate"},
      {"--clip", real_number(s.clip, "NORM", 0.0, 1e9), "largest gradient norm; 0 for no limit"},
      {"--mode", one_of(s.mode, {"sharded", "graph"}), "ZeRO, or one GPU replaying a CUDA graph"},
      {"--zero", whole_number(s.zero, 0, 3), "ZeRO stage"},
      {"--offload", one_of(s.offload, {"none", "states", "all"}),
       "keep in host memory the states (stage 1 on), or the weights too (stage 3)"},
      {"--ranks", whole_number(s.ranks, 1, 64), "processes to start, one for each GPU"},
      {"--replicas", whole_number(s.replicas, 1, 1 << 20),
       "copies of the model, each sharded over its own ranks"},
      {"--reduction", one_of(s.reduction, {"ordered", "native"}),
       "native is NCCL's own sum, and gives up the same bits"},
      {"--id-file", file_name(s.id_file), "under a launcher: a new path that every rank can read"},
      {"--timeout", real_number(s.timeout, "SECONDS", 0.001, 1e6), "how long to wait for a rank"},
  };
}

}  // namespace

settings parse_settings(std::span<const std::string_view> arguments) {
  settings chosen;
  parse_flags(flags_for(chosen), arguments);
  if (chosen.mode == "graph" &&
      (chosen.ranks > 1 || chosen.replicas > 1 || chosen.offload != "none")) {
    throw cli::flag_error(
        "--mode graph uses one GPU alone; leave out --ranks, --replicas and --offload");
  }
  return chosen;
}

std::string usage() {
  settings defaults;
  return describe_flags("train_cuda",
                        "Trains a small perceptron in bf16, with one process for each GPU.",
                        flags_for(defaults));
}

}  // namespace train_cuda
