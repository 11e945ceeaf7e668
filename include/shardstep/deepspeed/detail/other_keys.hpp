#pragma once

// DeepSpeed's keys that no reader honours. A feature that would change what is learnt is refused.
// The rest tune DeepSpeed's machinery, or trade exactness for speed, and are reported.

#include <array>
#include <cstdint>
#include <string_view>

#include <shardstep/deepspeed/detail/node.hpp>

namespace shardstep::detail::configs {

enum class verdict : std::uint8_t { harmless, changes_memory, changes_training };

/// Keys that are unused for the same reason. Each of `keys` may appear in each of `sections`. Both
/// lists are separated by spaces, and the section "." is the top level.
struct key_group {
  std::string_view sections;
  std::string_view keys;
  std::string_view reason;
  verdict weight = verdict::harmless;
};

inline constexpr std::string_view zero_section = "zero_optimization";
inline constexpr std::string_view offload_sections =
    "zero_optimization.offload_optimizer zero_optimization.offload_param";

inline constexpr auto other_keys = std::to_array<key_group>({
    {".", "amp torch_autocast", "only fp16 and bf16 choose the precision",
     verdict::changes_training},
    {".", "tensor_parallel sequence_parallel_size expert_parallel", "ranks are only data-parallel",
     verdict::changes_training},
    {".",
     "sparse_attention progressive_layer_drop curriculum_learning data_efficiency "
     "compression_training quantize_training weight_quantization eigenvalue elasticity",
     "the model and its data are the trainer's", verdict::changes_training},
    {zero_section, "zenflow", "every weight is updated at every step", verdict::changes_training},

    {".",
     "steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level logging timers "
     "tensorboard wandb comet csv_monitor comms_logger flops_profiler",
     "logging is the trainer's"},
    {".",
     "activation_checkpointing pipeline pipeline_parallel dataloader_drop_last vocabulary_size "
     "use_data_before_expert_parallelism managed_gradient_accumulation",
     "the model and its loop are the trainer's"},
    {".",
     "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer disable_python_gc compile "
     "autotuning hybrid_engine graph_harvesting disable_allgather allgather_size sparse_gradients",
     "it tunes DeepSpeed's own engine"},
    {".",
     "prescale_gradients gradient_predivide_factor communication_data_type fp32_allreduce "
     "seq_parallel_communication_data_type data_types",
     "gradients always add up in fp32"},
    {".", "checkpoint nebula datastates", "checkpoints have one format, and no setting here"},
    {".", "deterministic_mode", "every run gives the same bits already"},
    {".", "aio", "offload_options sets how files are read and written"},
    {". optimizer", "max_grad_norm", "DeepSpeed ignores it too; did you mean gradient_clipping?"},

    {"optimizer", "legacy_fusion", "every rule has one fused kernel"},
    {"optimizer.params", "fused foreach set_grad_none torch_adam",
     "every rule has one fused kernel"},
    {"optimizer.params", "fp32_optimizer_states",
     "the precision alone decides how states are kept"},
    {"optimizer.params", "adam_w_mode", R"(it goes with "type": "Adam")"},
    {"scheduler.params",
     "warmup_min_lr warmup_max_lr warmup_num_steps warmup_type total_num_steps warmup_min_ratio "
     "cos_min_ratio cycle_min_lr cycle_max_lr decay_lr_rate cycle_first_step_size "
     "cycle_second_step_size cycle_first_stair_count cycle_second_stair_count decay_step_size "
     "cycle_momentum cycle_min_mom cycle_max_mom decay_mom_rate lr_range_test_min_lr "
     "lr_range_test_step_size lr_range_test_step_rate lr_range_test_staircase",
     "it belongs to another type of schedule"},
    {"fp16 bf16 bfloat16", "auto_cast immediate_grad_update",
     "casts and gradients are the trainer's"},
    {"fp16 bf16 bfloat16", "check_overflow check_grad_overflow", "overflow is always checked for"},
    {"fp16 bf16 bfloat16",
     "fp16_master_weights_and_grads bf16_master_weights_and_grads bf16_optimizer_states",
     "the precision alone decides how masters and states are kept", verdict::changes_memory},

    {zero_section,
     "contiguous_gradients reduce_scatter use_multi_rank_bucket_allreduce allgather_partitions "
     "allgather_bucket_size round_robin_gradients parameter_alignment legacy_stage1 "
     "stage3_use_all_reduce_for_fetch_params use_all_reduce_for_fetch_params "
     "stage3_allgather_sequential allgather_sequential",
     "shards are flat, and are reduced and gathered one way"},
    {zero_section,
     "stage3_max_live_parameters max_live_parameters stage3_max_reuse_distance max_reuse_distance "
     "stage3_module_granularity_threshold module_granularity_threshold leaf_module",
     "a unit is gathered while its handle lives, up to max_gathered_units"},
    {zero_section, "sub_group_size", "the update works in place, or in offload_options' chunks"},
    {zero_section,
     "stage3_gather_16bit_weights_on_model_save gather_16bit_weights_on_model_save "
     "stage3_gather_fp16_weights_on_model_save elastic_checkpoint load_from_fp32_weights "
     "pipeline_loading_checkpoint",
     "every checkpoint loads on any ranks, and export_weights writes whole weights"},
    {zero_section,
     "zero_quantized_weights zero_quantized_nontrainable_weights "
     "zero_quantized_gradients zeropp_loco_param",
     "nothing is quantised to be sent"},
    {zero_section, "zero_hpz_partition_size",
     "there is no second partition of the weights; mics_shard_size keeps gathers on a host",
     verdict::changes_memory},
    {zero_section, "mics_hierarchical_params_gather", "gathers go by host anyway"},
    {zero_section,
     "ignore_unused_parameters compute_grad_norm memory_efficient_linear override_module_apply "
     "log_trace_cache_warnings enable_sanity_checks retain_gpu_grad_partition_until_step reflow "
     "save_muon_momentum_buffer_in_memory cpu_offload_use_pin_memory",
     "it tunes DeepSpeed's own engine"},
    {offload_sections,
     "buffer_count buffer_size max_in_cpu pipeline_read pipeline_write pipeline fast_init "
     "super_offload cpuadam_cores_perc",
     "offload_options sets the chunks and threads, and transfers always overlap"},
    {offload_sections, "ratio", "all of the states are offloaded", verdict::changes_memory},
});

/// Calls `visit(path, group)` for each key in `other_keys`.
template <class Visit>
void for_each_other_key(Visit visit) {
  for (const key_group& group : other_keys) {
    for (const std::string_view section : split(group.sections, ' ')) {
      for (const std::string_view key : split(group.keys, ' ')) {
        visit(path_to(section == "." ? "" : section, key), group);
      }
    }
  }
}

}  // namespace shardstep::detail::configs
