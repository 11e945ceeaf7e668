#ifndef SHARDSTEP_SHARDSTEP_H
#define SHARDSTEP_SHARDSTEP_H

// shardstep for C99, and for C++ before 20. Link shardstep::c. docs/c.md is the guide.
//
// Pointers. None may be NULL unless its contract says so or its count is 0. What a call is given is
// copied, except for the caller's buffers. A result is written only if the call succeeds.
//
// Structs. One that starts with `struct_size` may gain fields at its end. Take it from its
// `shardstep_default_` function, which has the defaults of the C++ API, and then set what you need.
// One that the library hands out singly may grow too, so keep only the pointer to it. The others,
// such as those that it hands out as arrays, never change.
//
// Threads. Devices and finished layouts may be shared. Other handles serve one thread at a time.
// Every rank makes the calls that are marked collective, in the same order. A rank may refuse its
// own bad argument before it meets the others; it should then call `shardstep_ranks_abort`. Use
// that to stop a thread in a call, too: `pthread_cancel` or `longjmp` out of one ends the process.

// NOLINTBEGIN(modernize-*, performance-enum-size): this is C
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The target shardstep::c_mpi defines this.
#if defined(SHARDSTEP_C_MPI)
#include <mpi.h>
#endif

#if defined(__cplusplus)
extern "C" {
#endif

// Errors.

/// No exception leaves this API. Each of the C++ API's has a status.
typedef int shardstep_status;
enum {
  SHARDSTEP_OK,
  /// A bad argument or a call out of order. Nothing was changed.
  SHARDSTEP_USAGE_ERROR,
  /// The machine or the build lacks what was asked for, such as memory, an ISA or a rule.
  SHARDSTEP_RESOURCE_ERROR,
  /// A file could not be made, read or written.
  SHARDSTEP_IO_ERROR,
  /// A file is missing, cut short, altered, or not of the format that it should be.
  SHARDSTEP_DAMAGED_FILE_ERROR,
  /// Ranks disagreed, or one of them failed, left or stalled.
  SHARDSTEP_COMMUNICATION_ERROR,
  /// Gradients overflowed at the smallest loss scale. Weights and states are intact.
  SHARDSTEP_LOSS_SCALE_ERROR,
  /// A CUDA call or kernel failed.
  SHARDSTEP_DEVICE_ERROR,
  /// Anything else, such as a callback that failed.
  SHARDSTEP_OTHER_ERROR
};

/// The message of this thread's latest failure, or "". It is valid until its next one, and is cut
/// short after 8,191 bytes.
const char* shardstep_last_error(void);

// Devices.

typedef struct shardstep_device shardstep_device;

/// What `cudaStream_t` and `ncclComm_t` point to, so that this header needs neither library's.
struct CUstream_st;
struct ncclComm;

/// The CPU, with as many threads as this process should use. The library owns it.
const shardstep_device* shardstep_cpu(void);

/// The CPU with at most so many threads, or with 0 as `shardstep_cpu`.
shardstep_status shardstep_device_create_cpu(int threads, shardstep_device** device);

/// Link shardstep::c_cuda. The current GPU of whichever thread uses the device. Work is queued on
/// `stream`, a `cudaStream_t` that is borrowed and may be NULL. Weights, gradients and states are
/// then in its memory, and all else is in host memory.
shardstep_status shardstep_device_create_cuda(struct CUstream_st* stream,
                                              shardstep_device** device);

/// Whatever was made with the device goes on working. Every `destroy` ignores NULL.
void shardstep_device_destroy(shardstep_device* device);

// Rules and precisions.

/// A rule that SHARDSTEP_C_RULES left out of the build gives SHARDSTEP_RESOURCE_ERROR.
typedef int shardstep_rule_kind;
enum {
  SHARDSTEP_ADAMW,
  SHARDSTEP_ADAM,
  SHARDSTEP_LION,
  SHARDSTEP_ADAGRAD,
  SHARDSTEP_SGD,
  SHARDSTEP_MOMENTUM_SGD,
  SHARDSTEP_LAMB,
  SHARDSTEP_MUON,
  /// Only for `shardstep_step_rows`.
  SHARDSTEP_SPARSE_ADAM
};

/// LAMB's `correction`, and Muon's `scaling` and `products`.
enum { SHARDSTEP_CORRECT_MOMENTS, SHARDSTEP_CORRECT_RATE, SHARDSTEP_CORRECT_NONE };
enum {
  SHARDSTEP_SCALE_ORIGINAL,
  SHARDSTEP_SCALE_MATCH_RMS_ADAMW,
  SHARDSTEP_SCALE_SPECTRAL_UNCLAMPED
};
enum { SHARDSTEP_PRODUCTS_FASTEST, SHARDSTEP_PRODUCTS_FP32 };

/// The fields of all rules, with the names and meanings that they have in <shardstep/rules/>. One
/// that its kind lacks is 0, and any other value is refused.
typedef struct shardstep_rule {
  size_t struct_size;
  shardstep_rule_kind kind;
  int correction, iterations, scaling, products;
  bool nesterov, eps_inside_sqrt;
  double lr, weight_decay, beta1, beta2, eps, lr_decay, momentum, dampening, min_trust, max_trust;
} shardstep_rule;

/// The type of an array's elements. One of 16 bits may be held in a `uint16_t`.
typedef int shardstep_element;
enum { SHARDSTEP_FLOAT, SHARDSTEP_BF16, SHARDSTEP_FP16 };

/// One that SHARDSTEP_C_PRECISIONS left out of the build gives SHARDSTEP_RESOURCE_ERROR.
typedef int shardstep_precision;
enum {                   // Weights and gradients   Master                States
  SHARDSTEP_FP32,        // float                   none                  float
  SHARDSTEP_MIXED_BF16,  // bf16                    float                 float
  SHARDSTEP_MIXED_FP16,  // fp16                    float                 float
  SHARDSTEP_SPLIT,       // bf16                    int16_t remainders    float
  SHARDSTEP_PURE_BF16,   // bf16                    none                  bf16
  SHARDSTEP_COMPACT      // bf16                    int8_t remainders     two as moments, one bf16
};

/// The bytes of SHARDSTEP_COMPACT's moments for so many weights. Align them to 8.
#define SHARDSTEP_MOMENT_BYTES(size) (((size) + 31) / 32 * 72)

// Models.

/// One tensor of a model.
typedef struct shardstep_tensor_spec {
  size_t struct_size;
  /// Unique in its layout, and UTF-8.
  const char* name;
  const size_t* shape;
  size_t dimensions;
  /// A frozen tensor has no gradient, master copy or state.
  bool frozen;
  /// For Muon: whether a matrix is [inputs, outputs].
  bool inputs_first;
  /// A frozen tensor that has this is an array of float in every precision.
  bool keep_fp32;
  /// For Muon: the outputs of each matrix that is fused in it.
  const size_t* splits;
  size_t split_count;
  /// These multiply the rule's `lr` and `weight_decay`.
  double lr_factor, decay_factor;
  /// Which of the optimizer's rules updates it, counting from 0.
  size_t group;
} shardstep_tensor_spec;

/// A model's tensors, in the units in which they are gathered and reduced. Units and tensors are
/// each numbered from 0, in the order in which they were added.
typedef struct shardstep_layout shardstep_layout;

shardstep_status shardstep_layout_create(shardstep_layout** layout);
void shardstep_layout_destroy(shardstep_layout* layout);

/// Appends a unit. A tied tensor is listed once, in one unit.
shardstep_status shardstep_layout_add_unit(shardstep_layout* layout, const char* name,
                                           const shardstep_tensor_spec* tensors, size_t count);

/// These give the number of the unit or the tensor that has this name.
shardstep_status shardstep_layout_find_unit(const shardstep_layout* layout, const char* name,
                                            size_t* unit);
shardstep_status shardstep_layout_find_tensor(const shardstep_layout* layout, const char* name,
                                              size_t* tensor);

// Steps, without ZeRO.

typedef struct shardstep_context {
  size_t struct_size;
  /// The number of this update, from 1.
  int64_t step;
  /// Multiplies each gradient: the clip factor over the loss scale, say. 0 is refused.
  double grad_scale;
  /// These and `step` seed random rounding. Give each tensor its own id. To step part of a tensor,
  /// set `first_index` to the index in the tensor at which the arrays start.
  uint64_t seed, tensor_id, first_index;
} shardstep_context;

/// One tensor's arrays, each of `size` elements of the types that its precision has. Those that the
/// precision and the rule have no use for must be NULL. States start as zero bytes. Adam, AdamW and
/// LAMB have two, SGD has none, and the others have one. Moments are one array for both.
typedef struct shardstep_arrays {
  size_t size;
  void* weights;
  void* master;
  const void* gradient;
  void* states[2];
} shardstep_arrays;

/// Updates one tensor, or unless the rule is LAMB a flat array of several, in one pass.
shardstep_status shardstep_step(const shardstep_device* device, const shardstep_rule* rule,
                                const shardstep_context* context, shardstep_precision precision,
                                const shardstep_arrays* arrays);

/// Updates the listed rows of a row-major matrix, and no others. The gradient has `width` elements
/// for each entry of `rows`, and those of a repeated row are added up. The rule is sparse Adam, or
/// Adagrad or SGD without weight decay.
shardstep_status shardstep_step_rows(const shardstep_device* device, const shardstep_rule* rule,
                                     const shardstep_context* context,
                                     shardstep_precision precision, const shardstep_arrays* arrays,
                                     const int64_t* rows, size_t row_count, size_t width);

/// The memory for Muon's steps. On a GPU it must outlive the work that is queued with it.
typedef struct shardstep_muon_scratch shardstep_muon_scratch;

/// Makes room on `device` for the largest matrix among tensors of these shapes.
shardstep_status shardstep_muon_scratch_create(const shardstep_device* device,
                                               const shardstep_tensor_spec* tensors, size_t count,
                                               shardstep_muon_scratch** scratch);
void shardstep_muon_scratch_destroy(shardstep_muon_scratch* scratch);

/// Updates one tensor with Muon, on the scratch's device. Of `tensor` it reads the shape,
/// `inputs_first` and the splits.
shardstep_status shardstep_step_muon(shardstep_muon_scratch* scratch, const shardstep_rule* rule,
                                     const shardstep_context* context,
                                     shardstep_precision precision, const shardstep_arrays* arrays,
                                     const shardstep_tensor_spec* tensor);

/// The L2 norm of a gradient. It is finite if every element is; if it is not, skip the step.
shardstep_status shardstep_grad_norm(const shardstep_device* device, shardstep_element element,
                                     const void* gradient, size_t size, double* norm);

/// min(1, limit / (norm + 1e-6)), the `grad_scale` that clips. A limit of 0 gives 1.
double shardstep_clip_factor(double norm, double limit);

/// Copies `size` elements, widening exactly or rounding to nearest, ties to even.
shardstep_status shardstep_convert(const shardstep_device* device, shardstep_element from_element,
                                   const void* from, shardstep_element to_element, void* to,
                                   size_t size);

// Ranks. A `timeout` is the seconds that a rank waits for the others before all get an error, and
// 0 takes the default of ten minutes.

/// One rank's link to the others.
typedef struct shardstep_ranks shardstep_ranks;

/// Fills `ranks` with `count` handles, in rank order. Start a thread for each, and hand it one. A
/// job that runs alone has a count of 1, and needs no other thread.
shardstep_status shardstep_ranks_create_threads(int count, double timeout, shardstep_ranks** ranks);

#if defined(SHARDSTEP_C_MPI)
/// Link shardstep::c_mpi. Collective. It works on a duplicate of `comm`. The caller starts MPI,
/// with MPI_THREAD_MULTIPLE unless `overlap` is off, and finalizes it after destroying the handles.
/// If another rank has stalled, MPI_Finalize ends the job after the timeout, and does not hang.
shardstep_status shardstep_ranks_create_mpi(MPI_Comm comm, double timeout, shardstep_ranks** ranks);
#endif

/// Link shardstep::c_cuda, built with NCCL. Collective. It borrows an `ncclComm_t`, whose GPU must
/// be the current one. A timeout or an NCCL error aborts that, and so does any failure of this call
/// but SHARDSTEP_USAGE_ERROR. If ncclCommAbort itself never returns, the process is ended.
shardstep_status shardstep_ranks_create_nccl(struct ncclComm* comm, double timeout,
                                             shardstep_ranks** ranks);

/// Whether the `ncclComm_t` has been aborted, which frees it. Ask after destroying the optimizers,
/// then destroy `ranks`, and call ncclCommDestroy only if it has not.
shardstep_status shardstep_ranks_nccl_aborted(const shardstep_ranks* ranks, bool* aborted);

/// Once the optimizers that use it are gone too, the other ranks learn that this one has left.
void shardstep_ranks_destroy(shardstep_ranks* ranks);

/// This rank, from 0, and the number of ranks. For NULL they give -1, and leave a message.
int shardstep_rank(const shardstep_ranks* ranks);
int shardstep_rank_count(const shardstep_ranks* ranks);

/// Collective, on host memory. Slot r of `all` gets rank r's `bytes`, say to average a loss.
shardstep_status shardstep_ranks_all_gather(shardstep_ranks* ranks, const void* mine, size_t bytes,
                                            void* all);

/// Makes every rank's waiting and later calls fail, with this reason. Any thread may call it.
shardstep_status shardstep_ranks_abort(shardstep_ranks* ranks, const char* reason);

// The options of ZeRO.

/// For a size that is left to the optimizer, or a budget that is not set.
#define SHARDSTEP_AUTOMATIC SIZE_MAX
#define SHARDSTEP_NO_EMA (-1.0)

enum { SHARDSTEP_ON_DEVICE, SHARDSTEP_ON_HOST, SHARDSTEP_ON_DISK };
enum { SHARDSTEP_REDUCE_ORDERED, SHARDSTEP_REDUCE_NATIVE };

/// The fields of `loss_scaling` in <shardstep/training/loss_scaler.hpp>.
typedef struct shardstep_loss_scaling {
  size_t struct_size;
  bool dynamic, consecutive_hysteresis;
  int hysteresis;
  int64_t window;
  double initial, minimum;
} shardstep_loss_scaling;

/// Weights and gradients that the caller owns, with their numbers of elements. They are of the
/// precision's type, in the device's memory, and must outlive the optimizer. After
/// SHARDSTEP_COMMUNICATION_ERROR, MPI may still hold them: call MPI_Abort before you free them.
typedef struct shardstep_buffers {
  void* weights;
  size_t weight_count;
  void* gradients;
  size_t gradient_count;
} shardstep_buffers;

/// Apart from `device`, these are the fields of `zero_options` and of its members, which
/// <shardstep/zero/options.hpp> explains. Wherever options are taken, NULL gives the defaults.
typedef struct shardstep_options {
  size_t struct_size;
  /// NULL is `shardstep_cpu()`.
  const shardstep_device* device;
  /// At stages 0 and 1, the caller's own arrays: one entry that has all tensors end to end, or one
  /// for each tensor. Either may leave out the gradients of frozen tensors.
  const shardstep_buffers* buffers;
  size_t buffer_count;
  /// NULL is dynamic scaling for fp16 gradients, and none for others.
  const shardstep_loss_scaling* loss_scale;
  /// Gradients are clipped to this global norm; 0 turns clipping off.
  double max_grad_norm;
  /// The decay of a moving average of the weights, or SHARDSTEP_NO_EMA.
  double ema_decay;
  uint64_t rounding_seed;
  bool skip_unused, overlap, share_memory, reduce_at_step, poison_released, snapshot_buffer;
  int max_micro_batches, max_gathered_units, max_open_gradients, replicas, reduction, group_size;
  size_t reduce_buffer_bytes, prefetch_bytes;
  size_t largest_resident_unit, resident_total, update_wave;
  /// Where each is kept: SHARDSTEP_ON_DEVICE, SHARDSTEP_ON_HOST or SHARDSTEP_ON_DISK.
  int offload_states, offload_weights, offload_gradients;
  int offload_threads;
  /// It may be NULL unless something is on disk.
  const char* offload_folder;
  size_t chunk_size, file_chunk_size;
  bool io_uring, direct_io, download_early, check_machine;
  size_t host_budget, gpu_budget, host_reserve, gpu_reserve;
} shardstep_options;

// The plan.

/// Bytes, by what they are for. Master weights count as states.
typedef struct shardstep_memory_use {
  size_t weights, gradients, states, buffers;
} shardstep_memory_use;

/// What one rank holds, apart from the caller's buffers.
typedef struct shardstep_plan {
  size_t struct_size;
  /// On the GPU, in ordinary host memory, in pinned host memory, and in files.
  shardstep_memory_use device, host, pinned, disk;
  /// How much of `host` the other ranks map too.
  size_t shared;
} shardstep_plan;

/// Flags that say where a planned job runs. The second is for threads or MPI on one machine.
enum { SHARDSTEP_PLAN_GPU = 1, SHARDSTEP_PLAN_ONE_HOST = 2 };

/// What each rank of such an optimizer will hold. This is arithmetic alone: it uses no device, and
/// of the caller's buffers it notes only that there are some.
shardstep_status shardstep_plan_memory(const shardstep_layout* layout, const shardstep_rule* rules,
                                       size_t rule_count, shardstep_precision precision, int stage,
                                       int rank_count, int flags, const shardstep_options* options,
                                       shardstep_plan* plan);

// The ZeRO optimizer. <shardstep/zero/sharded_optimizer.hpp> has more on each of its calls.

typedef struct shardstep_optimizer shardstep_optimizer;

/// Collective. It takes a rule for each group, and a stage from 0 to 3. It allocates all that the
/// optimizer will use, or else none does on any rank. The weights have no values yet, unless they
/// are the caller's own.
shardstep_status shardstep_optimizer_create(const shardstep_layout* layout,
                                            const shardstep_rule* rules, size_t rule_count,
                                            shardstep_precision precision, int stage,
                                            shardstep_ranks* ranks,
                                            const shardstep_options* options,
                                            shardstep_optimizer** optimizer);

/// The same for two arrays of the caller's, as one tensor that is named "weights". LAMB and Muon
/// must know where each real tensor ends, so they are refused.
shardstep_status shardstep_optimizer_create_flat(void* weights, void* gradients, size_t size,
                                                 const shardstep_rule* rule,
                                                 shardstep_precision precision, int stage,
                                                 shardstep_ranks* ranks,
                                                 const shardstep_options* options,
                                                 shardstep_optimizer** optimizer);

/// Every pointer that the optimizer gave goes with it.
void shardstep_optimizer_destroy(shardstep_optimizer* optimizer);

/// Sets `count` elements of a tensor, from index `first` on, and returns 0. Any other result makes
/// the call fail on every rank. It must return, and not leave by `longjmp`.
typedef int (*shardstep_fill)(void* user, size_t tensor, size_t first, float* values, size_t count);

/// Collective. Sets every weight through `fill`, which each rank calls for its share. After a
/// failure, the weights need to be set again.
shardstep_status shardstep_initialize(shardstep_optimizer* optimizer, shardstep_fill fill,
                                      void* user);

/// Collective, with the caller's buffers. Takes the weights that are in them now, as creation and
/// the first step do.
shardstep_status shardstep_adopt_weights(shardstep_optimizer* optimizer);

/// Collective from stage 2. Points `weights` at each of the unit's `count` tensors, whole, until
/// the unit is released. One release is enough, however often the unit was gathered.
shardstep_status shardstep_gather(shardstep_optimizer* optimizer, size_t unit, const void** weights,
                                  size_t count);
shardstep_status shardstep_release(shardstep_optimizer* optimizer, size_t unit);

/// Points `gradients` at memory for one micro-batch's gradient of each of the unit's `count`
/// tensors, or at NULL for a frozen one, until the unit is reduced. Without `zeroed`, the caller
/// must write every element.
shardstep_status shardstep_open_gradients(shardstep_optimizer* optimizer, size_t unit, bool zeroed,
                                          void** gradients, size_t count);

/// Says that this rank has no gradient for a tensor whose unit is open, or which is in the caller's
/// buffers. It then counts as zero, and with `skip_unused` is left alone if no rank has one.
shardstep_status shardstep_mark_unused(shardstep_optimizer* optimizer, size_t tensor);

/// Collective, unless at stage 0 or 1 it only accumulates. Averages a unit's open gradients over
/// the ranks, and adds them to this step's. With the caller's buffers it is optional, and starts
/// early what the step would do; leave those gradients alone from then on.
shardstep_status shardstep_reduce(shardstep_optimizer* optimizer, size_t unit);

/// Collective. Forgets the gradients since the last step. Open ones are closed even if it fails.
shardstep_status shardstep_discard_gradients(shardstep_optimizer* optimizer);

/// One tensor's L2 norms, before the update.
typedef struct shardstep_norms {
  double gradient, weights;
} shardstep_norms;

/// What a step did. It is the same on every rank.
typedef struct shardstep_report {
  /// Updates made so far, this one included unless it was skipped.
  int64_t step;
  /// The global norm, after `grad_scale`, without the loss scale and before clipping.
  double grad_norm;
  double clip_factor;
  /// The scale that these gradients were made with.
  double loss_scale;
  /// A step is skipped if a gradient is not finite. The name is of the first such tensor, or "".
  bool skipped;
  const char* non_finite_tensor;
  /// Those of every tensor if they were asked for, and otherwise NULL.
  const shardstep_norms* norms;
} shardstep_report;

typedef struct shardstep_step_options {
  size_t struct_size;
  /// Whether to report each tensor's norms, which reads the gradients and weights once more.
  bool report_norms;
  /// Multiplies the gradients, before clipping: 1.0 / k averages k micro-batches. 0 is refused.
  double grad_scale;
} shardstep_step_options;

/// Collective. Unscales, clips and applies the gradients. A skipped step is no error. Unless
/// `report` is NULL it gets one that is valid until the next step.
shardstep_status shardstep_optimizer_step(shardstep_optimizer* optimizer,
                                          const shardstep_step_options* options,
                                          const shardstep_report** report);

/// Collective. These put the moving average in the weights' place, and take it out again.
shardstep_status shardstep_swap_in_ema(shardstep_optimizer* optimizer);
shardstep_status shardstep_swap_out_ema(shardstep_optimizer* optimizer);

/// Collective. These get and set `count` of a tensor's weights in full precision, and one of
/// its states, from index `first` on.
shardstep_status shardstep_read(shardstep_optimizer* optimizer, size_t tensor, size_t first,
                                float* values, size_t count);
shardstep_status shardstep_write(shardstep_optimizer* optimizer, size_t tensor, size_t first,
                                 const float* values, size_t count);
shardstep_status shardstep_read_state(shardstep_optimizer* optimizer, size_t state, size_t tensor,
                                      size_t first, float* values, size_t count);
shardstep_status shardstep_write_state(shardstep_optimizer* optimizer, size_t state, size_t tensor,
                                       size_t first, const float* values, size_t count);

/// Sets the first group's rate. The others keep the ratios to it that they were created with. Every
/// rank sets the same rates and rules.
shardstep_status shardstep_set_lr(shardstep_optimizer* optimizer, double lr);

/// These get and set one group's rate, and set all its hyperparameters from a rule of its kind.
shardstep_status shardstep_group_lr(const shardstep_optimizer* optimizer, size_t group, double* lr);
shardstep_status shardstep_set_group_lr(shardstep_optimizer* optimizer, size_t group, double lr);
shardstep_status shardstep_set_group_rule(shardstep_optimizer* optimizer, size_t group,
                                          const shardstep_rule* rule);

/// What the backward pass must multiply the loss by.
shardstep_status shardstep_loss_scale(const shardstep_optimizer* optimizer, double* scale);

/// The updates made so far, in all and to one tensor. Skipped steps do not count.
shardstep_status shardstep_step_count(const shardstep_optimizer* optimizer, int64_t* steps);
shardstep_status shardstep_steps_of(const shardstep_optimizer* optimizer, size_t tensor,
                                    int64_t* steps);

/// Collective. The first sets those counts for all tensors. The second then gives one tensor fewer.
shardstep_status shardstep_set_step_count(shardstep_optimizer* optimizer, int64_t steps);
shardstep_status shardstep_set_steps_of(shardstep_optimizer* optimizer, size_t tensor,
                                        int64_t steps);

/// What this rank holds.
shardstep_status shardstep_memory(const shardstep_optimizer* optimizer, shardstep_plan* plan);

// Files. These calls are collective, and come between steps. Their last argument may be NULL if the
// result is not wanted. A result is valid until the optimizer's next call of the same kind.

/// Whatever else the caller needs in order to go on, such as its place in the data. UTF-8.
typedef struct shardstep_entry {
  const char* key;
  const char* value;
} shardstep_entry;

typedef struct shardstep_save_options {
  size_t struct_size;
  /// How many of this run's checkpoints remain afterwards; 0 keeps all.
  size_t keep;
  const shardstep_entry* metadata;
  size_t metadata_count;
  /// Not 0: frozen tensors go in a folder beside the checkpoints, which is written once.
  int frozen_once;
  /// Not 0: the call returns at once, and another thread writes.
  int background;
} shardstep_save_options;

/// Adds a checkpoint to `folder`, which every rank must see, and gives its path. After a failure
/// the earlier ones are as they were.
shardstep_status shardstep_save_checkpoint(shardstep_optimizer* optimizer, const char* folder,
                                           const shardstep_save_options* options,
                                           const char** path);

/// Waits for the save that is in the background, if there is one, and gives its status on every
/// rank. The next save begins with this.
shardstep_status shardstep_finish_saving(shardstep_optimizer* optimizer);

typedef struct shardstep_checkpoint {
  const char* path;
  int64_t step;
  /// Sorted by key.
  const shardstep_entry* metadata;
  size_t metadata_count;
  /// Rank 0 also prints these to standard error.
  const char* const* warnings;
  size_t warning_count;
} shardstep_checkpoint;

/// Restores weights, states, step count, rate, loss scale and rounding seed, whatever the ranks,
/// stage, device and precision that saved them. Every byte is verified before anything changes.
shardstep_status shardstep_load_checkpoint(shardstep_optimizer* optimizer, const char* path,
                                           const shardstep_checkpoint** loaded);

/// Loads the latest checkpoint in `folder` that is not damaged. If there are none at all it
/// succeeds, and gives NULL.
shardstep_status shardstep_load_latest_checkpoint(shardstep_optimizer* optimizer,
                                                  const char* folder,
                                                  const shardstep_checkpoint** loaded);

/// Gives a tensor's name in a file from its name in the layout. The result is copied at once, and
/// NULL makes the call fail. Where the function itself is NULL, the names are the same.
typedef const char* (*shardstep_rename)(void* user, const char* name);

/// Chooses tensors by their names in the layout.
typedef bool (*shardstep_filter)(void* user, const char* name);

typedef struct shardstep_weights_options {
  size_t struct_size;
  /// For a load: tensors that the file lacks keep their values.
  bool allow_missing;
  shardstep_rename name_in_file;
  void* user;
  /// For a load: the only tensors that may be missing, and those that may have more rows than the
  /// file's. Either may be NULL.
  shardstep_filter may_be_missing, may_gain_rows;
  /// For an export: the tensors to write, or NULL for all, and the size above which it is split
  /// into files with an index, or 0.
  shardstep_filter include;
  size_t max_file_bytes;
} shardstep_weights_options;

/// Tensors of the layout that the file lacks, and tensors of the file that the layout lacks.
typedef struct shardstep_loaded_weights {
  const char* const* missing;
  size_t missing_count;
  const char* const* unused;
  size_t unused_count;
} shardstep_loaded_weights;

/// Sets the weights from a safetensors file, a Hugging Face index or folder, or a checkpoint.
shardstep_status shardstep_load_weights(shardstep_optimizer* optimizer, const char* path,
                                        const shardstep_weights_options* options,
                                        const shardstep_loaded_weights** loaded);

/// Writes the full-precision weights, rounded to `element`, in safetensors format.
shardstep_status shardstep_export_weights(shardstep_optimizer* optimizer, const char* file,
                                          shardstep_element element,
                                          const shardstep_weights_options* options);

// Defaults.

/// These write the defaults to the first `size` bytes of a struct, and set its `struct_size`. They
/// are for other languages' bindings. C calls the functions below, which know the size.
void shardstep_init_rule(shardstep_rule* rule, size_t size, shardstep_rule_kind kind);
void shardstep_init_tensor_spec(shardstep_tensor_spec* tensor, size_t size);
void shardstep_init_context(shardstep_context* context, size_t size);
void shardstep_init_loss_scaling(shardstep_loss_scaling* scaling, size_t size);
void shardstep_init_options(shardstep_options* options, size_t size);
void shardstep_init_step_options(shardstep_step_options* options, size_t size);
void shardstep_init_save_options(shardstep_save_options* options, size_t size);
void shardstep_init_weights_options(shardstep_weights_options* options, size_t size);
void shardstep_init_plan(shardstep_plan* plan, size_t size);

/// A kind that does not exist is refused when the rule is used.
static inline shardstep_rule shardstep_default_rule(shardstep_rule_kind kind) {
  shardstep_rule rule;
  shardstep_init_rule(&rule, sizeof rule, kind);
  return rule;
}

/// It borrows the name and the shape.
static inline shardstep_tensor_spec shardstep_default_tensor_spec(const char* name,
                                                                  const size_t* shape,
                                                                  size_t dimensions) {
  shardstep_tensor_spec tensor;
  shardstep_init_tensor_spec(&tensor, sizeof tensor);
  tensor.name = name;
  tensor.shape = shape;
  tensor.dimensions = dimensions;
  return tensor;
}

static inline shardstep_context shardstep_default_context(int64_t step) {
  shardstep_context context;
  shardstep_init_context(&context, sizeof context);
  context.step = step;
  return context;
}

static inline shardstep_loss_scaling shardstep_default_loss_scaling(void) {
  shardstep_loss_scaling scaling;
  shardstep_init_loss_scaling(&scaling, sizeof scaling);
  return scaling;
}

static inline shardstep_options shardstep_default_options(void) {
  shardstep_options options;
  shardstep_init_options(&options, sizeof options);
  return options;
}

static inline shardstep_step_options shardstep_default_step_options(void) {
  shardstep_step_options options;
  shardstep_init_step_options(&options, sizeof options);
  return options;
}

static inline shardstep_save_options shardstep_default_save_options(void) {
  shardstep_save_options options;
  shardstep_init_save_options(&options, sizeof options);
  return options;
}

static inline shardstep_weights_options shardstep_default_weights_options(void) {
  shardstep_weights_options options;
  shardstep_init_weights_options(&options, sizeof options);
  return options;
}

static inline shardstep_plan shardstep_default_plan(void) {
  shardstep_plan plan;
  shardstep_init_plan(&plan, sizeof plan);
  return plan;
}

#if defined(__cplusplus)
}
#endif
// NOLINTEND(modernize-*, performance-enum-size)

#endif
