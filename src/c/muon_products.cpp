// Muon's matrix products on the CPU. They are apart so that they are optimised in every build.

#include <shardstep/muon/detail/cpu_orthogonalizer.hpp>

template class shardstep::detail::orthogonalizer<shardstep::cpu<>>;
