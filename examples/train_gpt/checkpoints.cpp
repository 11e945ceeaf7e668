#include "checkpoints.hpp"

#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <iostream>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <system_error>

#include <shardstep/io.hpp>

#include "model_folder.hpp"

namespace train_gpt {
namespace {

namespace fs = std::filesystem;
namespace ss = shardstep;

constexpr const char* done_key = "steps done";
constexpr const char* head_name = "lm_head.weight";

std::string text_of(double rate) {
  std::ostringstream text;
  text << rate;
  return text.str();
}

/// What shapes a run without being part of the optimizer.
ss::checkpoint_metadata circumstances_of(const settings& run, const corpus& data, double rate) {
  ss::checkpoint_metadata facts{
      {"--heads", std::to_string(run.model.heads)},
      {"--lr", text_of(run.lr.value_or(0))},
      {"the next step's rate", text_of(rate)},
      {"--seed", std::to_string(run.seed)},
      {"sequences per step", std::to_string(run.sequences_per_step())},
      {data.tokens().unit() + " of training text", std::to_string(data.training_size())}};
  if (!run.model_dir.empty()) {  // Otherwise it is part of wpe's shape.
    facts["--context"] = std::to_string(run.context);
  }
  return facts;
}

ss::tensor_renamer names_in_files(const settings& run) {
  return [&run](const std::string& name) { return run.name_prefix + name; };
}

/// Some files also hold the causal masks.
bool is_a_mask(const std::string& name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias");
}

/// Others hold the tied embedding a second time, as the head. This loads the head in the
/// embedding's place, and refuses the model if that changes anything.
void require_tied_head(sharded_gpt& model, const settings& run) {
  const std::string before = model.weights_hash();
  const auto head_only = [](const std::string& name) {
    return name == "wte.weight" ? head_name : "";
  };
  const std::string fault = "the weights in '" + run.model_dir + "' have an '" + head_name +
                            "' that differs from '" + run.name_prefix +
                            "wte.weight', and train_gpt " +
                            "implements only a tied head; give --model a model that has one";
  try {
    ss::load_weights(model.optimizer(), run.model_dir,
                     {.name_in_file = head_only, .allow_missing = true});
  } catch (const ss::usage_error&) {
    throw std::runtime_error(fault);  // It has another shape or type.
  }
  if (model.weights_hash() != before) {
    throw std::runtime_error(fault);
  }
}

void make_writable_folder(const std::string& flag, const fs::path& folder) {
  std::error_code fault;
  fs::create_directories(folder, fault);
  if (!fault && access(folder.c_str(), W_OK | X_OK) != 0) {
    fault.assign(errno, std::generic_category());
  }
  if (fault) {
    throw std::runtime_error("cannot write to the folder '" + folder.string() +
                             "': " + fault.message() + "; give " + flag + " another path");
  }
}

}  // namespace

settings prepare_outputs(settings run) {
  if (!run.save.empty()) {
    make_writable_folder("--save", run.save);
    std::error_code no_such_folder;
    if (!fs::equivalent(run.save, run.resume, no_such_folder) &&
        !ss::list_checkpoints(run.save).empty()) {
      std::cerr << "train_gpt: '" + run.save +
                       "' has checkpoints that this run does not go on from, " +
                       "so it will remove none; did you mean --resume " + run.save + "?\n";
      run.keep = 0;
    }
  }
  if (!run.export_file.empty()) {
    make_writable_folder("--export", fs::absolute(run.export_file).parent_path());
    if (fs::is_directory(run.export_file)) {
      throw std::runtime_error("--export '" + run.export_file +
                               "' is a folder; name a file, such as model.safetensors");
    }
    if (exports_a_folder(run)) {
      check_export_folder(run);
    } else if (!run.model_dir.empty()) {
      std::cerr << "train_gpt: '" + run.export_file + "' will hold the weights alone; " +
                       "for transformers, give --export a folder\n";
    }
  }
  return run;
}

void load_model(sharded_gpt& model, const settings& run) {
  const ss::loaded_weights loaded =
      ss::load_weights(model.optimizer(), run.model_dir, {.name_in_file = names_in_files(run)});
  for (const std::string& name : loaded.unused) {
    if (name == head_name) {
      require_tied_head(model, run);
    } else if (!is_a_mask(name)) {
      throw std::runtime_error("the weights in '" + run.model_dir + "' include '" + name +
                               "', which the GPT-2 of its config.json lacks; give --model a " +
                               "language model's folder, with the config.json that belongs to it");
    }
  }
}

void save(ss::any_optimizer<>& optimizer, const settings& run, const recipe& chosen,
          const corpus& data, std::uint64_t done) {
  const double rate = next_rate(run, chosen, done, optimizer.step_count());
  ss::save_options options{.keep = run.keep,
                           .metadata = circumstances_of(run, data, rate),
                           .background = run.save_in_background};
  options.metadata[done_key] = std::to_string(done);
  ss::save_checkpoint(optimizer, run.save, options);
}

void finish_saving(ss::any_optimizer<>& optimizer) { ss::finish_saving(optimizer); }

std::uint64_t resume(ss::any_optimizer<>& optimizer, const settings& run, const recipe& chosen,
                     const corpus& data, std::ostream& out) {
  std::optional<ss::loaded_checkpoint> loaded = ss::load_latest_checkpoint(optimizer, run.resume);
  if (!loaded) {
    out << "resume     no checkpoint in " << run.resume << " yet, so starting at step 1\n";
    return 0;
  }
  ss::checkpoint_metadata& saved = loaded->metadata;
  const std::string path = loaded->path;
  std::uint64_t done = 0;
  if (!(std::istringstream(saved[done_key]) >> done)) {
    throw std::runtime_error("'" + path +
                             "' was not saved by train_gpt; give --resume one that was");
  }
  // No tensor's shape shows the number of heads, yet the weights mean nothing under another.
  if (saved["--heads"] != std::to_string(run.model.heads)) {
    throw std::runtime_error("'" + path + "' is of another model; use --heads " + saved["--heads"]);
  }
  out << "resume     after step " << done << ", from " << path << '\n';
  const double rate = next_rate(run, chosen, done, optimizer.step_count());
  for (const auto& [what, now] : circumstances_of(run, data, rate)) {
    if (const std::string before = saved.contains(what) ? saved[what] : "unknown"; before != now) {
      out << "           " << what << " was " << before << ", and is now " << now << '\n';
    }
  }
  if (done > run.steps) {
    out << "           that is past --steps " << run.steps << ", so there is nothing to train\n";
  }
  return done;
}

void export_model(ss::any_optimizer<>& optimizer, const settings& run, ss::communicator_ref ranks) {
  const ss::export_options options{.name_in_file = names_in_files(run)};
  if (run.export_type == "bf16") {
    ss::export_weights<ss::bf16>(optimizer, run.export_file, options);
  } else if (run.export_type == "fp16") {
    ss::export_weights<ss::fp16>(optimizer, run.export_file, options);
  } else {
    ss::export_weights<float>(optimizer, run.export_file, options);
  }
  if (exports_a_folder(run) && ranks.rank() == 0) {
    complete_export(run);
  }
}

}  // namespace train_gpt
