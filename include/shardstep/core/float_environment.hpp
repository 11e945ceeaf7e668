#pragma once

// A guard that keeps the caller's floating-point mode from changing a result.

#include <cstdint>

namespace shardstep::detail {

/// While it lives, this thread rounds to nearest, keeps subnormals and traps nothing. Loading one
/// library built with -ffast-math turns on flush-to-zero in some threads and not in others, which
/// would make results depend on the thread count.
class default_float_environment {
 public:
  default_float_environment() : callers_(read()) {
    if (differs()) {
      write(standard);
    }
  }
  ~default_float_environment() {
    if (differs()) {
      write(callers_);
    }
  }
  default_float_environment(const default_float_environment&) = delete;
  default_float_environment(default_float_environment&&) = delete;
  default_float_environment& operator=(const default_float_environment&) = delete;
  default_float_environment& operator=(default_float_environment&&) = delete;

 private:
#if defined(__x86_64__)
  using word = std::uint32_t;  // MXCSR, whose low six bits only record past exceptions
  static constexpr word standard = 0x1f80;
  static constexpr word mode_bits = 0xffc0;

  static word read() {
    word value = 0;  // NOLINT(misc-const-correctness): the asm writes it
    asm volatile("stmxcsr %0" : "=m"(value));
    return value;
  }
  static void write(word value) { asm volatile("ldmxcsr %0" : : "m"(value) : "memory"); }
#elif defined(__aarch64__)
  using word = std::uint64_t;  // FPCR
  static constexpr word standard = 0;
  static constexpr word mode_bits = ~word{0};

  static word read() {
    word value = 0;  // NOLINT(misc-const-correctness): the asm writes it
    asm volatile("mrs %0, fpcr" : "=r"(value));
    return value;
  }
  static void write(word value) { asm volatile("msr fpcr, %0" : : "r"(value) : "memory"); }
#else
  using word = unsigned;  // Other CPUs keep the caller's mode.
  static constexpr word standard = 0;
  static constexpr word mode_bits = 0;

  static word read() { return standard; }
  static void write(word /*value*/) {}
#endif

  [[nodiscard]] bool differs() const { return (callers_ & mode_bits) != standard; }

  word callers_;
};

}  // namespace shardstep::detail
