#pragma once

// The collective calls of a rank: how they are recorded, and how errors describe them.

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include <shardstep/core/checksum.hpp>
#include <shardstep/core/text.hpp>
#include <shardstep/zero/layout.hpp>

namespace shardstep::detail {

/// In the order of `words_for`. It has 64 bits so that a `collective_call` has no padding to send.
enum class operation : std::uint64_t {  // NOLINT(performance-enum-size)
  construct,
  initialize,
  gather,
  reduce,
  finish,
  step,
  discard,
  publish,
  read,
  read_state,
  write_state,
  set_steps_of,
  write,
  save,
  load,
  load_weights,
  export_weights,
  swap_in_ema,
  swap_out_ema,
  adopt,
  set_step_count,
  finish_saving
};

/// A call that every rank must make.
struct collective_call {
  operation what{};
  /// The unit or tensor, if the operation has one.
  std::uint64_t subject = 0;
  /// A checksum of whatever else must be the same on every rank.
  std::uint64_t arguments = 0;

  /// Whether the call waits for all ranks before it changes anything. A gather or a reduction does
  /// not, so that it can overlap with the caller's work.
  [[nodiscard]] bool is_blocking() const {
    return what != operation::gather && what != operation::reduce;
  }

  /// A checksum that goes on from `hash` with this call.
  [[nodiscard]] std::uint64_t added_to(std::uint64_t hash) const {
    return checksum(arguments, checksum(subject, checksum(static_cast<std::uint64_t>(what), hash)));
  }

  friend bool operator==(const collective_call&, const collective_call&) = default;
};

/// How errors speak of an operation, and of the `arguments` in which two ranks' calls differ.
struct operation_words {
  std::string_view doing;
  std::string_view arguments = "ranges";
};

inline operation_words words_for(operation what) {
  constexpr std::array<operation_words, 22> words{{
      {"building its optimizer"},
      {"initializing"},
      {"gathering ", "handles still held"},
      {"reducing ", "numbers of micro-batches behind them"},
      {"finishing its gradients"},
      {"stepping", "rates, hyperparameters or grad_scale (or report_norms)"},
      {"discarding its gradients"},
      {"publishing its weights"},
      {"reading "},
      {"reading a state of "},
      {"writing a state of ", "states, ranges or values"},
      {"setting the steps of ", "counts"},
      {"writing ", "ranges or values"},
      {"saving a checkpoint", "folders, options or metadata (saving is collective)"},
      {"loading a checkpoint", "paths or options"},
      {"loading weights", "paths or options"},
      {"exporting its weights", "paths or options"},
      {"swapping its EMA in"},
      {"swapping its EMA out"},
      {"adopting the caller's weights, as its first step does"},
      {"setting its step count", "counts"},
      {"finishing a save"},
  }};
  const auto index = static_cast<std::size_t>(what);
  return index < words.size() ? words[index] : operation_words{"in a call of its own"};
}

/// Such as "gathering block.3". A rank that is in another optimizer's call may name a unit or a
/// tensor that this layout lacks.
inline std::string describe(const layout& model, const collective_call& call) {
  std::string doing{words_for(call.what).doing};
  if (!call.is_blocking()) {
    return doing + (call.subject < model.units().size() ? model.unit(unit_id{call.subject}).name
                                                        : concat("unit ", call.subject));
  }
  if (call.what >= operation::read && call.what <= operation::write) {
    return doing + (call.subject < model.tensors().size()
                        ? model.tensor(tensor_id{call.subject}).name
                        : concat("tensor ", call.subject));
  }
  return doing;
}

struct ranks_call {
  std::size_t rank;
  collective_call call;
};

/// The error for two ranks whose calls do not match. If the calls are equal, they were made to
/// different optimizers.
inline std::string describe_difference(const layout& model, const ranks_call& odd,
                                       const ranks_call& usual) {
  const collective_call& its = odd.call;
  const collective_call& first = usual.call;
  const auto either_is = [&](operation what) { return its.what == what || first.what == what; };
  const std::string advice =
      either_is(operation::save)
          ? "; saving is collective, so every rank must save at once"
          : concat("; every rank must make the same calls",
                   either_is(operation::reduce) && !either_is(operation::gather)
                       ? ", or at stages 0 and 1 set reduce_at_step"
                       : "");
  if (its.what != first.what || its.subject != first.subject) {
    return concat("rank ", odd.rank, " is ", describe(model, its), " while rank ", usual.rank,
                  " is ", describe(model, first), advice);
  }
  const std::string both =
      concat("rank ", odd.rank, " and rank ", usual.rank, " are ", describe(model, first));
  return its == first ? concat(both, " in different optimizers", advice)
                      : concat(both, " with different ", words_for(first.what).arguments,
                               "; these must be the same on every rank");
}

/// A rank's calls since all ranks last waited for each other. Ranks compare the summaries, and
/// need the calls themselves only to say where they parted.
class call_log {
 public:
  struct summary {
    std::uint64_t count = 0;
    /// A checksum of all calls but the latest.
    std::uint64_t earlier_hash = 0;
    collective_call latest;

    friend bool operator==(const summary&, const summary&) = default;
  };

  /// Whether the next call fills the log.
  [[nodiscard]] bool nearly_full() const { return summary_.count + 1 == calls_.size(); }

  void append(const collective_call& call) {
    summary_.earlier_hash = hash_;
    summary_.latest = call;
    calls_[summary_.count++] = call;
    hash_ = call.added_to(hash_);
  }

  /// Empties the log. The summary keeps the latest call, for error messages.
  void clear() {
    summary_.count = 0;
    hash_ = 0;
  }

  [[nodiscard]] const summary& summarize() const { return summary_; }

  /// The first `count` calls. Another thread may read them while more are appended.
  [[nodiscard]] std::span<const collective_call> first(std::size_t count) const {
    return std::span{calls_}.first(count);
  }

 private:
  std::array<collective_call, 1024> calls_{};
  summary summary_;
  std::uint64_t hash_ = 0;
};

}  // namespace shardstep::detail
