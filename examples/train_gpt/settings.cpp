#include "settings.hpp"

#include <limits>
#include <vector>

#include "flags.hpp"

namespace train_gpt {
namespace {

// The upper limits keep every size that is derived from the flags far from overflow.
std::vector<cli::flag> flags_of(settings& run) {
  return {
      {"--data", cli::file_name(run.data),
       "text or token file to train on [the library's own headers]"},
      {"--model", cli::folder_name(run.model_dir), "fine-tune this Hugging Face GPT-2"},
      {"--config", cli::file_name(run.config), "a DeepSpeed config; other flags override it"},
      {"--log", cli::file_name(run.log), "write a JSON record for each step, and a last one"},
      {"--steps", cli::whole_number(run.steps, 1, 1'000'000'000), "the step to stop at"},
      {"--seed", cli::whole_number(run.seed, 0, std::numeric_limits<std::uint64_t>::max()),
       "decides initial weights, batches and the sample"},
      {"--comm", cli::one_of(run.comm, {"threads", "mpi"}),
       "ranks are threads, or mpirun's processes"},
      {"--ranks", cli::whole_number(run.ranks, 1, 1024),
       "data-parallel ranks; with mpi, mpirun's -n"},
      {"--threads", cli::whole_number(run.threads, 0, 1024),
       "optimizer threads for each rank; 0 is automatic"},
      {"--zero", cli::whole_number(run.zero, 0, 3), "ZeRO stage: 0, 1, 2 or 3"},
      {"--replicas", cli::whole_number(run.replicas, 1, 1 << 20),
       "copies of the model, each sharded over its own ranks"},
      {"--group-size", cli::whole_number(run.group_size, 0, 1 << 20),
       "ranks whose gradients are added first; 0 is those of a host"},
      {"--reduction", cli::one_of(run.reduction, {"ordered", "native"}),
       "native is MPI's own sum, and gives up the same bits"},
      {"--batch", cli::whole_number(run.batch, 1, largest_batch),
       "sequences for each rank and micro-batch"},
      {"--accumulate", cli::whole_number(run.accumulate, 1, largest_batch),
       "micro-batches in a step"},
      {"--optimizer",
       cli::one_of(run.optimizer,
                   {"adamw", "adam", "lion", "adagrad", "sgd", "momentum_sgd", "lamb", "muon"}),
       "the update rule; muon leaves all but the blocks' matrices to adamw"},
      {"--lr", cli::real_number(run.lr, "RATE", 0, 1e9), "peak learning rate [by optimizer]"},
      {"--precision", cli::precision(run.precision), "storage of weights, gradients and states"},
      {"--isa", cli::one_of(run.isa, {"auto", "scalar", "avx2", "avx512", "neon"}),
       "instruction set of the optimizer's kernels"},
      {"--timeout", cli::real_number(run.timeout, "SECONDS", 1e-3, 1e6),
       "how long a rank waits for the others"},
      {"--no-overlap", cli::present(run.no_overlap),
       "do without the thread and buffers for overlap"},
      {"--no-shared-memory", cli::present(run.no_shared_memory),
       "copy between ranks, even on one host"},
      {"--offload", cli::one_of(run.offload, {"none", "nvme"}),
       "keep the states in files, and at stage 3 everything"},
      {"--offload-dir", cli::folder_name(run.offload_dir), "the folder for those files"},
      {"--memory-budget", cli::size(run.memory_budget), "the most that optimizers take on a host"},
      {"--save", cli::folder_name(run.save), "save a checkpoint there at the end, or when stopped"},
      {"--save-every", cli::whole_number(run.save_every, 0, 1'000'000'000),
       "also save after every so many steps"},
      {"--save-in-background", cli::present(run.save_in_background),
       "write each checkpoint during the next step's passes"},
      {"--keep", cli::whole_number(run.keep, 0, 1'000'000), "checkpoints to keep; 0 keeps all"},
      {"--resume", cli::folder_name(run.resume), "go on from the latest checkpoint there, if any"},
      {"--export", cli::file_name(run.export_file),
       "write the final weights; with --model, a folder"},
      {"--export-type", cli::one_of(run.export_type, {"fp32", "bf16", "fp16"}), "their type"},
      {"--layers", cli::whole_number(run.model.layers, 1, 1024), "transformer blocks"},
      {"--width", cli::whole_number(run.model.width, 1, 65536), "size of a token's embedding"},
      {"--heads", cli::whole_number(run.model.heads, 1, 65536),
       "attention heads; must divide --width"},
      {"--context", cli::whole_number(run.context, 1, 65536), "bytes or tokens in a sequence"},
      {"--sample", cli::whole_number(run.sample, 0, 1'000'000),
       "tokens to write at the end; with --model, 40"},
  };
}

}  // namespace

settings parse_settings(std::span<const std::string_view> arguments) {
  settings run;
  run.given = parse_flags(flags_of(run), arguments);
  run.model.context = run.context;
  if (run.model_dir.empty() && run.model.width % run.model.heads != 0) {
    throw cli::flag_error("--heads " + std::to_string(run.model.heads) +
                          " does not divide --width " + std::to_string(run.model.width) +
                          "; make the width a multiple of the heads");
  }
  if (run.offload != "none" && run.zero == 0) {
    throw cli::flag_error("--offload " + run.offload + " needs --zero 1, 2 or 3, not 0");
  }
  if ((run.save_every != 0 || run.save_in_background) && run.save.empty()) {
    throw cli::flag_error(
        std::string{run.save_every != 0 ? "--save-every" : "--save-in-background"} +
        " needs a folder; add --save DIR");
  }
  return run;
}

settings with_ranks(settings run, std::optional<int> processes) {
  if (processes && run.ranks != 0 && run.ranks != *processes) {
    throw cli::flag_error("--ranks is " + std::to_string(run.ranks) + ", but MPI started " +
                          std::to_string(*processes) + "; use mpirun -n " +
                          std::to_string(run.ranks) + ", or leave out --ranks");
  }
  run.ranks = processes.value_or(run.ranks != 0 ? run.ranks : 2);
  return run;
}

std::string help_text() {
  settings defaults = with_ranks({}, std::nullopt);
  return describe_flags(
      "train_gpt", "Trains a byte-level GPT-2, or fine-tunes a real one. Defaults are in brackets.",
      flags_of(defaults));
}

}  // namespace train_gpt
