#pragma once

// What code that is compiled without CUDA needs of a GPU's runtime, and two scopes built on it.

namespace shardstep::detail {

/// All of these are null for the CPU.
struct device_hooks {
  /// Makes a GPU the calling thread's current one, and returns the one that was.
  int (*select_gpu)(int) = nullptr;
  /// Goes back to that one. It cannot fail, so that destructors may call it.
  void (*restore_gpu)(int) noexcept = nullptr;
  void (*begin_range)(const char*) = nullptr;
  void (*end_range)() = nullptr;
};

/// Makes a GPU current for as long as it lives. Each thread starts on GPU 0, so an object that is
/// handed to another thread would otherwise launch its kernels on the wrong GPU.
class gpu_scope {
 public:
  gpu_scope(const device_hooks& hooks, int gpu) {
    if (hooks.select_gpu != nullptr) {
      before_ = hooks.select_gpu(gpu);
      restore_ = before_ != gpu ? hooks.restore_gpu : nullptr;
    }
  }
  gpu_scope(const gpu_scope&) = delete;
  gpu_scope& operator=(const gpu_scope&) = delete;
  ~gpu_scope() {
    if (restore_ != nullptr) {
      restore_(before_);
    }
  }

 private:
  int before_ = 0;
  void (*restore_)(int) noexcept = nullptr;
};

/// Names a span of the calling thread's time, and the GPU work that it queues, for a profiler.
class profiler_range {
 public:
  profiler_range(const device_hooks& hooks, const char* name) : end_(hooks.end_range) {
    if (end_ != nullptr) {
      hooks.begin_range(name);
    }
  }
  profiler_range(const profiler_range&) = delete;
  profiler_range& operator=(const profiler_range&) = delete;
  ~profiler_range() {
    if (end_ != nullptr) {
      end_();
    }
  }

 private:
  void (*end_)();
};

}  // namespace shardstep::detail
