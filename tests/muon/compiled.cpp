#include <shardstep/muon/detail/cpu_orthogonalizer.hpp>

template class shardstep::detail::orthogonalizer<shardstep::cpu<>>;
