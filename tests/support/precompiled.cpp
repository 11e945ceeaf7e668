// CMake needs a source file in order to build precompiled.hpp.
