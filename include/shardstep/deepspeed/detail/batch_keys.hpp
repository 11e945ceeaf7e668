#pragma once

// Reads the three batch sizes: total = micro-batch x accumulation x ranks.

#include <algorithm>
#include <cstdint>

#include <shardstep/deepspeed/config.hpp>
#include <shardstep/deepspeed/detail/entry.hpp>
#include <shardstep/deepspeed/detail/optimizer_keys.hpp>

namespace shardstep::detail::configs {

inline constexpr std::int64_t largest_batch = 1'000'000'000;

/// A size of 0 means that it is not known.
struct batch_sizes {
  std::int64_t total = 0;
  std::int64_t micro = 0;
  std::int64_t accumulation = 0;
};

class batch_reader {
 public:
  batch_reader(const entry& top, const deepspeed::trainer_values& trainer)
      : total_(top["train_batch_size"]),
        micro_(top["train_micro_batch_size_per_gpu"]),
        accumulation_(top["gradient_accumulation_steps"]),
        trainer_(&trainer) {}

  [[nodiscard]] batch_sizes read() const {
    const auto& wins = trainer_->overrides;
    batch_sizes sizes{
        0, size_in(micro_, wins.micro_batch_size, trainer_->micro_batch_size),
        size_in(accumulation_, wins.accumulation_steps, trainer_->accumulation_steps)};
    if (sizes.micro != 0 && sizes.accumulation != 0 &&
        (wins.micro_batch_size || wins.accumulation_steps)) {
      total_.no_effect("the trainer overrides one of its factors");
    } else {
      sizes.total = size_in(total_, false, 0);
    }

    const batch_sizes all = completed(sizes);
    const std::int64_t each_rank = all.micro * all.accumulation;
    if (all.total != 0 &&
        (all.total % each_rank != 0 || all.total / each_rank != trainer_->ranks)) {
      refuse(sizes);
    }
    return all;
  }

  /// Of the three sizes, only the accumulation affects memory. They need only agree on some number
  /// of ranks, because a config is often planned for another than it was written for.
  [[nodiscard]] std::int64_t accumulation_for_memory() const {
    const auto lenient = [&](const entry& given) {
      std::int64_t size = 0;
      given.tolerate([&] { size = size_in(given, false, 0); }, "planning without it");
      given.settle();
      return size;
    };
    const batch_sizes sizes{lenient(total_), lenient(micro_), lenient(accumulation_)};
    if (trainer_->overrides.accumulation_steps) {
      return trainer_->accumulation_steps;
    }
    if (!suits_some_ranks(sizes)) {
      refuse(sizes);
    }
    if (const std::int64_t each_rank = sizes.micro * sizes.accumulation;
        sizes.total != 0 && each_rank != 0 && sizes.total / each_rank != trainer_->ranks) {
      total_.note(concat("the batch sizes agree only on ", sizes.total / each_rank,
                         " ranks (planning for ", trainer_->ranks, ")"));
    }
    return completed(sizes).accumulation;
  }

 private:
  static std::int64_t size_in(const entry& given, bool trainer_wins, std::int64_t trainers) {
    if (trainer_wins) {
      given.give_way_to_trainer();
      return trainers;
    }
    return given.whole(0, 1, largest_batch);
  }

  static bool suits_some_ranks(const batch_sizes& given) {
    return given.total % (std::max<std::int64_t>(given.micro, 1) *
                          std::max<std::int64_t>(given.accumulation, 1)) ==
           0;
  }

  /// Fills in the micro-batch and the accumulation. Any two sizes give the third, rounded up. The
  /// trainer's values are used only for what the file leaves open.
  [[nodiscard]] batch_sizes completed(batch_sizes sizes) const {
    const auto rest = [&](std::int64_t known) {
      return (sizes.total - 1) / (known * trainer_->ranks) + 1;
    };
    const bool from_trainer = accumulation_.is_present();  // It is "auto", if it is unknown.
    if (sizes.micro == 0 &&
        (sizes.total == 0 || (sizes.accumulation == 0 && micro_.is_auto() && !from_trainer))) {
      sizes.micro = trainer_->micro_batch_size;
    }
    if (sizes.accumulation == 0 && sizes.total != 0 && sizes.micro != 0) {
      sizes.accumulation = rest(sizes.micro);
    } else if (sizes.accumulation == 0) {
      const bool implies_one = !from_trainer && (sizes.total != 0 || micro_.is_set());
      sizes.accumulation = implies_one ? 1 : trainer_->accumulation_steps;
    }
    sizes.micro = sizes.micro != 0 ? sizes.micro : rest(sizes.accumulation);
    return sizes;
  }

  [[noreturn]] void refuse(const batch_sizes& given) const {
    const batch_sizes nearest = completed(given);
    const std::int64_t each_rank = nearest.micro * nearest.accumulation;
    const bool other_ranks_fit = given.total % each_rank == 0;
    total_.refuse(concat(
        given.total, " is not micro-batch ", nearest.micro, " x accumulation ",
        nearest.accumulation, " x ", trainer_->ranks, " ranks; make them agree, or write \"auto\"",
        other_ranks_fit ? concat(", or run on ", given.total / each_rank, " ranks") : "",
        suits_some_ranks(given) ? "" : "; no number of ranks satisfies these batch sizes"));
  }

  entry total_;
  entry micro_;
  entry accumulation_;
  const deepspeed::trainer_values* trainer_;
};

}  // namespace shardstep::detail::configs
