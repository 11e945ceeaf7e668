// One rank's part in a run: it shards the model, resumes or loads it, trains, and saves.
#pragma once

#include <atomic>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <shardstep/deepspeed.hpp>
#include <shardstep/interop/libtorch_zero.hpp>
#include <shardstep/io.hpp>

#include "data.hpp"
#include "folders.hpp"
#include "losses.hpp"
#include "settings.hpp"

namespace finetune {

/// A signal handler sets this, and the run then saves and ends after its current step.
inline std::atomic<bool> asked_to_stop = false;

/// Each rank makes one, and calls `train`.
class trainer {
 public:
  trainer(const settings& run, ss::communicator_ref ranks)
      : run_(run),
        ranks_(ranks),
        out_(ranks.rank() == 0 ? std::cout.rdbuf() : nullptr),
        start_(read_starting_point(run, out_)),
        data_(run.data, start_.shape.vocabulary),
        recipe_(recipe_for(run, ranks.size(), data_)),
        model_(make_model(start_, run)),
        optimizer_(model_, division(), [&](const ss::layout& layout) {
          return ss::deepspeed::make_optimizer(layout, recipe_.config, ranks);
        }) {
    if (data_.has_pairs()) {
      load_reference();
    } else if (run.given.contains("--beta")) {
      fail("--beta is for DPO, but the data has no pairs; leave it out");
    }
  }

  void train() {
    if (ranks_.rank() == 0) {
      claim_output(run_);
    }
    introduce();
    if (!resume()) {
      load_starting_point(optimizer_, run_);
    }
    while (steps_done_ < recipe_.steps) {
      const bool stops = step();
      if (stops || steps_done_ % run_.save_every == 0 || steps_done_ == recipe_.steps) {
        save();
      }
      if (stops) {
        out_ << "Stopped. The same command goes on from here.\n";
        return;
      }
    }
    export_result(optimizer_, start_, run_, recipe_.config.precision, ranks_);
    if (!run_.logits.empty()) {
      write_logits();
    }
    out_ << "Done. In Python, load the result with\n  "
         << (start_.lora ? "peft.AutoPeftModelForCausalLM" : "transformers.AutoModelForCausalLM")
         << ".from_pretrained(" << fs::absolute(run_.output) << ")\n";
  }

 private:
  [[nodiscard]] ss::module_options division() const {
    ss::module_options options = model_->division();
    // As in transformers' Trainer, the norms' weights do not decay.
    options.describe = [](ss::tensor_spec& tensor) {
      tensor.decay_factor = tensor.name.ends_with("norm.weight") ? 0 : 1;
    };
    return options;
  }

  /// DPO's reference is the model as the run began. It is sharded too, but has only weights.
  void load_reference() {
    const ss::deepspeed::config& config = recipe_.config;
    ss::zero_options options = config.options;
    if (options.budget.host) {  // The two models share it.
      options.budget.host_reserve += optimizer_->memory().in_memory().total();
    }
    reference_ = make_model(start_, run_);
    frozen_.emplace(reference_, reference_->division(), model_->norm->weight.scalar_type(),
                    config.stage, ranks_, options);
    load_starting_point(*frozen_, run_);
  }

  void introduce() {
    for (const std::string& note : recipe_.config.notes) {
      out_ << note << '\n';
    }
    const ss::memory_plan memory =
        optimizer_->memory() + (frozen_ ? frozen_->memory() : ss::memory_plan{});
    out_ << (frozen_ ? "DPO" : "Supervised training") << (start_.lora ? " with LoRA" : " in full")
         << ": " << data_.size() << " examples, " << recipe_.examples_per_step << " in a step\n"
         << "ZeRO stage " << recipe_.config.stage.number() << " in "
         << ss::name_of(recipe_.config.precision) << ": " << ranks_.size() << " x "
         << ss::format_bytes(memory.in_memory().total()) << " of memory, and "
         << ss::format_bytes(memory.disk.total()) << " of files for each rank\n"
         << std::flush;
  }

  /// Returns whether any rank has been asked to stop.
  bool step() {
    const auto began = std::chrono::steady_clock::now();
    const std::vector<example> examples = data_.take(examples_done_, recipe_.examples_per_step);
    // The step's loss is a mean over all ranks' labels, or pairs. Every rank has the data, so it
    // counts them without asking the others.
    const auto labels = (collate(examples).labels != no_label).sum().item<double>();
    const double terms = frozen_ ? static_cast<double>(examples.size()) : labels;

    struct outcome {
      double loss = 0;
      bool stops = false;
    } mine;
    const auto batch_size = static_cast<std::size_t>(recipe_.config.micro_batch_size);
    for (int i = 0; i < recipe_.config.accumulation_steps; ++i) {
      const int turn = i * ranks_.size() + ranks_.rank();
      const std::size_t first = static_cast<std::size_t>(turn) * batch_size;
      const sequences batch = collate(std::span(examples).subspan(first, batch_size));
      const Tensor sum = frozen_ ? dpo_loss(*model_, *reference_, batch, run_.beta)
                                 : supervised_loss(*model_, batch);
      // The optimizer averages the ranks' gradients, but these shares are meant to add up.
      optimizer_.backward(sum / terms * ranks_.size());
      mine.loss += sum.item<double>() / terms;
    }
    recipe_.config.apply_schedule(*optimizer_);
    const ss::step_report report = optimizer_.step();
    ++steps_done_;
    examples_done_ += recipe_.examples_per_step;

    mine.stops = asked_to_stop;
    outcome all;
    for (const outcome& each : ss::gather_values(ranks_, mine)) {
      all = {all.loss + each.loss, all.stops || each.stops};
    }
    show(all.loss, report, std::chrono::steady_clock::now() - began);
    return all.stops;
  }

  void show(double loss, const ss::step_report& report, std::chrono::duration<double> took) {
    // Steps differ in length, so the estimate follows a moving average.
    pace_ = pace_ == 0 ? took.count() : std::lerp(pace_, took.count(), 0.1);
    const double minutes_left = pace_ * static_cast<double>(recipe_.steps - steps_done_) / 60;
    out_ << "step " << steps_done_ << '/' << recipe_.steps << std::fixed << std::setprecision(6)
         << "  loss " << loss << std::setprecision(3) << "  gradient " << report.grad_norm
         << std::scientific << std::setprecision(2) << "  lr " << optimizer_->lr() << std::fixed
         << std::setprecision(1) << "  " << took.count() << " s, " << minutes_left << " min left";
    if (report.skipped) {
      out_ << "  (skipped: the gradient of " << report.non_finite_tensor << " is not finite)";
    }
    out_ << '\n' << std::flush;
  }

  /// What makes this the same run as a saved one, apart from the tensors' names and shapes.
  [[nodiscard]] ss::checkpoint_metadata identity() const {
    const auto place = [](const fs::path& folder) {
      return folder.empty() ? "none" : (fs::absolute(folder) / "").lexically_normal().string();
    };
    return {{"--model", place(run_.model)},
            {"--adapter", place(run_.adapter)},
            {"the data's checksum", std::to_string(data_.digest())},
            {"LoRA's scale", start_.lora ? std::to_string(start_.lora->scale()) : "none"},
            {"--beta", frozen_ ? std::to_string(run_.beta) : "none"}};
  }

  void save() {
    // With `frozen_once`, all checkpoints of a LoRA run share one copy of the base model.
    ss::save_options options{.keep = 2, .metadata = identity(), .frozen_once = true};
    // A skipped step uses up data too, so the optimizer's own count of steps would not do.
    options.metadata["steps"] = std::to_string(steps_done_);
    options.metadata["examples"] = std::to_string(examples_done_);
    ss::save_checkpoint(optimizer_, checkpoint_folder(run_), options);
  }

  bool resume() {
    std::optional<ss::loaded_checkpoint> saved;
    try {
      saved = ss::load_latest_checkpoint(optimizer_, checkpoint_folder(run_));
    } catch (const ss::usage_error& misfit) {
      fail(misfit.what(), "\n'", run_.output, "' holds another run; give --output a new folder");
    }
    if (!saved) {
      return false;
    }
    for (const auto& [what, now] : identity()) {
      if (const std::string& before = saved->metadata[what]; before != now) {
        fail("'", run_.output, "' holds another run: ", what, " was ", before, ", and is now ", now,
             "; give --output a new folder");
      }
    }
    steps_done_ = std::stoll(saved->metadata.at("steps"));
    examples_done_ = std::stoll(saved->metadata.at("examples"));
    out_ << "Resuming after step " << steps_done_ << ", from " << saved->path.string() << '\n';
    return true;
  }

  /// These let another program check that it reads the export as the model that was trained.
  void write_logits() {
    const torch::NoGradGuard no_grad;
    const Tensor tokens = data_.take(0, 1).front().front().inputs.unsqueeze(0);
    const Tensor logits = ss::forward(model_, tokens, torch::ones_like(tokens, torch::kBool));
    if (ranks_.rank() == 0) {
      std::ofstream file(run_.logits, std::ios::binary);
      file.write(static_cast<const char*>(logits.data_ptr()),
                 logits.numel() * logits.element_size());
      if (!file.flush()) {
        fail("cannot write '", run_.logits, "'; give --logits another path");
      }
    }
  }

  const settings& run_;
  ss::communicator_ref ranks_;
  std::ostream out_;  ///< Only rank 0's leads anywhere.
  starting_point start_;
  dataset data_;
  recipe recipe_;
  std::shared_ptr<language_model> model_;
  ss::sharded_module<ss::any_optimizer<>> optimizer_;
  std::shared_ptr<language_model> reference_;
  std::optional<ss::frozen_module> frozen_;
  std::int64_t steps_done_ = 0;
  std::int64_t examples_done_ = 0;
  double pace_ = 0;  ///< Seconds for a step.
};

}  // namespace finetune
