#include <shardstep/zero/layout.hpp>

int main() { return static_cast<int>(shardstep::layout{}.parameters()); }
