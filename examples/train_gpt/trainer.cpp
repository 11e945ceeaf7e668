#include "trainer.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <iomanip>
#include <iostream>
#include <numeric>
#include <span>
#include <stdexcept>
#include <string>
#include <system_error>
#include <vector>

#include <shardstep/shardstep.hpp>

#include "checkpoints.hpp"
#include "console.hpp"
#include "corpus.hpp"
#include "launch.hpp"
#include "model_folder.hpp"
#include "recipe.hpp"
#include "run_log.hpp"
#include "sampling.hpp"
#include "sharded_gpt.hpp"
#include "stop_signals.hpp"

namespace train_gpt {
namespace {

namespace fs = std::filesystem;
using ss::format_bytes;

std::string data_name(const settings& run) {
  return run.data.empty() ? "shardstep's headers" : run.data;
}

void refuse_overwriting(const std::string& what, const std::vector<fs::path>& inputs,
                        const settings& run) {
  const auto check = [&](const fs::path& input, const std::string& flag,
                         const std::string& output) {
    if (std::error_code either_is_missing; fs::equivalent(input, output, either_is_missing)) {
      throw std::runtime_error(flag + " '" + output + "' would overwrite the " + what + " in '" +
                               input.string() + "'; give " + flag + " another name");
    }
  };
  for (const fs::path& input : inputs) {
    check(input, "--log", run.log);
    check(input, "--export", run.export_file);
  }
}

corpus load_corpus(const settings& run) {
  const std::vector<fs::path> files =
      run.data.empty() ? headers_in(TRAIN_GPT_HEADERS) : std::vector<fs::path>{run.data};
  refuse_overwriting("data", files, run);
  return {read_files(files), data_name(run), run.context, run.model.vocabulary};
}

std::vector<std::string> load_spellings(const settings& run, const corpus& data) {
  if (run.sample == 0) {
    return {};
  }
  return run.model_dir.empty() || data.tokens().is_text() ? byte_spellings() : read_spellings(run);
}

/// Adds in rank order, so every rank gets the same bits.
double sum_over(ss::communicator_ref ranks, double value) {
  const std::vector<double> values = ss::gather_values(ranks, value);
  return std::accumulate(values.begin(), values.end(), 0.0);
}

void describe_run(std::ostream& out, const settings& run, const corpus& data,
                  const sharded_gpt& model, const ss::cpu<>& device) {
  const ss::memory_use memory = model.memory().in_memory();
  const auto amount = [&](std::size_t size) {
    return data.tokens().is_text() ? format_bytes(size) : std::to_string(size) + " tokens";
  };
  out << "data       " << data_name(run) << ": " << amount(data.training_size()) << " to train on, "
      << amount(data.validation_size()) << " held back\n"
      << "model      " << model.parameters() << " parameters: layers " << run.model.layers
      << ", width " << run.model.width << ", heads " << run.model.heads << ", context "
      << run.context << '\n';
  if (!run.model_dir.empty()) {
    out << "           from " << run.model_dir << ": vocabulary " << run.model.vocabulary
        << ", positions " << run.model.context << ", trained without dropout\n";
  }
  out << "optimizer  " << run.optimizer << " in " << run.precision << ": ZeRO stage " << run.zero
      << ", ranks " << run.ranks << " (" << run.comm << ")"
      << (run.replicas > 1 ? ", replicas " + std::to_string(run.replicas) : "")
      << ", threads per rank " << device.thread_count() << ", isa "
      << ss::name_of(device.active_isa()) << '\n'
      << "memory     " << format_bytes(memory.total()) << " per rank: weights "
      << format_bytes(memory.weights) << ", gradients " << format_bytes(memory.gradients)
      << ", states " << format_bytes(memory.states) << ", buffers " << format_bytes(memory.buffers)
      << '\n';
  if (run.ranks > 1) {
    out << "exchange   " << model.exchange() << '\n';
  }
  if (!run.config.empty()) {
    out << "config     " << run.config << ": batch " << run.batch << ", accumulate "
        << run.accumulate << '\n';
  }
  if (const std::size_t files = model.memory().disk.total(); files > 0) {
    out << "files      " << format_bytes(files) << " per rank in " << run.offload_dir << ": "
        << model.file_io() << '\n';
  }
  out << std::endl;  // NOLINT(performance-avoid-endl): the first step may be long in coming
}

void describe_traffic(std::ostream& out, const ss::traffic_counters& traffic, std::uint64_t steps) {
  out << "\ntraffic    per rank and step: weights " << format_bytes(traffic.weight_bytes / steps)
      << ", gradients " << format_bytes(traffic.gradient_bytes / steps) << ", waiting "
      << std::fixed << std::setprecision(1)
      << 1e3 * traffic.waiting.count() / static_cast<double>(steps) << " ms\n";
}

/// A config's schedule may set more than the rate.
void schedule_next_step(std::uint64_t done, const settings& run, const recipe& chosen,
                        ss::any_optimizer<>& optimizer) {
  if (!run.config.empty()) {
    chosen.apply_schedule(optimizer);
    return;
  }
  for (std::size_t group = 0; group < chosen.rules.size(); ++group) {
    optimizer.set_group_lr(group, next_rate(run, chosen, done, optimizer.step_count(), group));
  }
}

step_record train_step(std::uint64_t step, const settings& run, const corpus& data,
                       sharded_gpt& model, ss::communicator_ref ranks) {
  const auto rank = static_cast<std::size_t>(ranks.rank());
  double loss = 0;
  for (std::size_t micro_batch = 0; micro_batch < run.accumulate; ++micro_batch) {
    const std::size_t first = (rank * run.accumulate + micro_batch) * run.batch;
    loss += model.accumulate_gradients(data.training_batch(run.seed, step, first, run.batch));
  }
  const ss::step_report report = model.step(run.accumulate);

  return {.step = step,
          .loss = sum_over(ranks, loss / static_cast<double>(run.accumulate)) / ranks.size(),
          .grad_norm = report.grad_norm,
          .lr = model.optimizer().lr(),
          .skipped = report.skipped,
          .rss_bytes = resident_bytes()};
}

/// The mean loss for a token of the text held back. Ranks take turns at the batches.
double validation_loss(const std::vector<batch>& batches, sharded_gpt& model,
                       ss::communicator_ref ranks) {
  double loss = 0;
  double tokens = 0;
  for (std::size_t first = 0; first < batches.size();
       first += static_cast<std::size_t>(ranks.size())) {
    // A rank that is left without a batch must still join the gathers; its result counts for
    // nothing.
    const std::size_t mine = first + static_cast<std::size_t>(ranks.rank());
    const double mean = model.loss(batches[std::min(mine, batches.size() - 1)]);
    if (mine < batches.size()) {
      const auto count = static_cast<double>(batches[mine].targets.size());
      loss += mean * count;
      tokens += count;
    }
  }
  const double all_loss = sum_over(ranks, loss);
  return all_loss / sum_over(ranks, tokens);
}

/// A signal may reach only some of the processes, and each at another step.
bool any_rank_is_asked_to_stop(ss::communicator_ref ranks) {
  return sum_over(ranks, asked_to_stop() ? 1 : 0) > 0;
}

/// Trains after step `done`, and returns the last step that it made: --steps, unless it was
/// stopped.
std::uint64_t train_steps(std::uint64_t done, const settings& run, const recipe& chosen,
                          const corpus& data, sharded_gpt& model, ss::communicator_ref ranks,
                          run_log& log, std::ostream& out) {
  progress meter(out, isatty(STDOUT_FILENO) != 0, run.steps,
                 run.sequences_per_step() * run.context);
  for (bool stopping = false; done < run.steps && !stopping;) {
    schedule_next_step(done, run, chosen, model.optimizer());
    const step_record record = train_step(++done, run, data, model, ranks);
    log.write(to_json(record));
    meter.update(record);
    if (!run.save.empty()) {
      stopping = any_rank_is_asked_to_stop(ranks);
      if (stopping || done == run.steps || (run.save_every != 0 && done % run.save_every == 0)) {
        save(model.optimizer(), run, chosen, data, done);
      }
    }
  }
  if (run.save_in_background) {
    finish_saving(model.optimizer());
  }
  return done;
}

void print_sample(const settings& run, const corpus& data, std::span<const std::string> spellings,
                  sharded_gpt& model, ss::communicator_ref ranks, std::ostream& out) {
  struct stopped : std::exception {};
  const auto predict = [&](std::span<const token> text) {
    if (any_rank_is_asked_to_stop(ranks)) {
      throw stopped{};
    }
    return model.next_log_probabilities(text);
  };
  try {
    const auto sample = sample_tokens(predict, data.prompt(), run.sample, run.seed);
    out << "\nsample:\n" << printable(spell(sample, spellings)) << '\n';
  } catch (const stopped&) {
    out << "\nstopped before the sample was written\n";
  }
}

/// Each process has read the data and the model's config itself, and the hosts' files may differ.
void require_same_inputs(const settings& run, const corpus& data, ss::communicator_ref ranks) {
  const auto require_same = [&](std::size_t mine, const std::string& what) {
    if (std::ranges::count(ss::gather_values(ranks, mine), mine) != ranks.size()) {
      throw std::runtime_error("the ranks do not all find the same " + what +
                               "; give every host the same copy");
    }
  };
  require_same(data.tokens().hash(), "data in " + data_name(run));
  require_same(run.model.heads,
               "number of heads");  // The optimizer compares all that shows in a shape.
}

/// Every rank runs all of this; rank 0 alone is heard.
void train_on_rank(const settings& run, const recipe& chosen, const corpus& data,
                   std::span<const std::string> spellings, const ss::cpu<>& device,
                   ss::communicator_ref ranks) {
  if (ranks.rank() == 0) {
    for (const std::string& note : chosen.notes) {
      std::cerr << "train_gpt: " + note + '\n';
    }
  }
  require_same_inputs(run, data, ranks);
  sharded_gpt model(run, chosen, ranks, device);
  if (!run.model_dir.empty()) {
    load_model(model, run);
  }

  std::ostream silence(nullptr);
  std::ostream& out = ranks.rank() == 0 ? std::cout : silence;
  const std::uint64_t resumed =
      run.resume.empty() ? 0 : resume(model.optimizer(), run, chosen, data, out);
  schedule_next_step(resumed, run, chosen, model.optimizer());  // If it refuses, the log is intact.
  run_log log(ranks.rank() == 0 ? run.log : "", resumed);
  describe_run(out, run, data, model, device);

  const ss::traffic_counters before_training = model.traffic();
  const std::uint64_t done = train_steps(resumed, run, chosen, data, model, ranks, log, out);
  if (done < run.steps) {
    out << "\nstopped and saved after step " << done << "; to go on, add --resume " << run.save
        << '\n';
    return;
  }
  if (done > resumed) {
    describe_traffic(out, model.traffic() - before_training, done - resumed);
  }
  if (!run.export_file.empty()) {
    export_model(model.optimizer(), run, ranks);
  }

  const final_record result{
      .isa = ss::name_of(device.active_isa()),
      .parameters = model.parameters(),
      .val_loss = validation_loss(data.validation_batches(run.batch), model, ranks),
      .planned_bytes = model.memory().in_memory().total(),
      .weights_hash = model.weights_hash()};
  log.write(to_json(result));
  out << "\nval_loss " << std::fixed << std::setprecision(3) << result.val_loss
      << "   weights_hash " << result.weights_hash << '\n';

  if (run.sample > 0) {
    print_sample(run, data, spellings, model, ranks, out);
  }
}

}  // namespace

void train(const settings& flags) {
  const settings asked = with_model(flags);
  if (!asked.save.empty()) {
    catch_stop_signals();
  }
  refuse_overwriting("model", model_files(asked), asked);
  refuse_overwriting("config", {asked.config}, asked);
  const corpus data = load_corpus(asked);
  const std::vector<std::string> spellings = load_spellings(asked, data);
  const ss::cpu<> device{.threads = asked.threads, .force_isa = ss::parse_isa(asked.isa)};
  if (!ss::cpu<>::can_run(device.force_isa)) {
    throw std::runtime_error("this CPU cannot run --isa " + asked.isa + "; use --isa auto");
  }
  launch(prepare_outputs(asked), [&](const settings& sized) -> rank_work {
    const recipe chosen = choose_recipe(sized);
    return [&, chosen, run = with_recipe(sized, chosen)](ss::communicator_ref ranks) {
      train_on_rank(run, chosen, data, spellings, device.shared_by(ranks.ranks_in_process()),
                    ranks);
    };
  });
}

}  // namespace train_gpt
