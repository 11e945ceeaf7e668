include(CheckCXXSourceCompiles)

# shardstep_add_kernels(<target>
#                       [RULES <adam|adamw|lion|adagrad|type>...]
#                       [PRECISIONS <fp32|bf16|fp16|split|pure-bf16|compact|type>...]
#                       [HEADERS <header>...]
#                       [COMPILE_OPTIONS <flag>...])
#
# Compiles the CPU kernels into <target> once per ISA, and makes shardstep::cpu<> choose among them
# at run time, in <target> and in whatever links it. RULES and PRECISIONS default to all that are
# built in. HEADERS declare your own. COMPILE_OPTIONS go last on the kernels' command lines.
function(shardstep_add_kernels target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "RULES;PRECISIONS;HEADERS;COMPILE_OPTIONS")
  _shardstep_check_kernel_target(${target})
  if(DEFINED arg_UNPARSED_ARGUMENTS)
    list(GET arg_UNPARSED_ARGUMENTS 0 unknown)
    _shardstep_refuse(
      "unknown argument '${unknown}'; use RULES, PRECISIONS, HEADERS or COMPILE_OPTIONS")
  endif()
  foreach(keyword RULES PRECISIONS)
    if(keyword IN_LIST arg_KEYWORDS_MISSING_VALUES)
      _shardstep_refuse("${keyword} lists nothing; leave it out to get all that are built in")
    endif()
  endforeach()

  set(includes "")
  set(declarations "")
  foreach(header IN LISTS arg_HEADERS)
    cmake_path(ABSOLUTE_PATH header NORMALIZE)
    if(NOT EXISTS "${header}" OR IS_DIRECTORY "${header}")
      _shardstep_refuse("there is no header ${header}; give its path from this CMakeLists.txt")
    endif()
    string(APPEND includes "#include \"${header}\"\n")
    file(READ "${header}" text)
    string(APPEND declarations " ${text} ")
  endforeach()

  _shardstep_kernel_types(rules rule "${arg_RULES}" "${declarations}"
    NAMES adam adamw lion adagrad
    TYPES shardstep::adam shardstep::adamw shardstep::lion shardstep::adagrad)
  _shardstep_kernel_types(precisions precision "${arg_PRECISIONS}" "${declarations}"
    NAMES fp32 bf16 fp16 split pure-bf16 compact
    TYPES shardstep::precision::fp32 shardstep::precision::mixed_bf16
          shardstep::precision::mixed_fp16 shardstep::precision::split
          shardstep::precision::pure_bf16 shardstep::precision::compact)

  set(instantiations "")
  foreach(rule IN LISTS rules)
    foreach(precision IN LISTS precisions)
      string(MAKE_C_IDENTIFIER "${rule}_${precision}" name)
      string(REGEX REPLACE "_+" "_" name "kernels_${name}")
      string(APPEND instantiations
        "[[gnu::used]] static constexpr shardstep_kernels<${rule}, ${precision}> ${name};\n")
    endforeach()
  endforeach()

  _shardstep_kernel_isas(isas)
  set(scalar_flags "")
  set(avx2_flags -mavx2)
  set(avx512_flags -mavx512f)
  set(neon_flags "")
  foreach(isa IN LISTS isas)
    set(source "${CMAKE_CURRENT_BINARY_DIR}/shardstep_kernels/${target}/${isa}.cpp")
    configure_file("${CMAKE_CURRENT_FUNCTION_LIST_DIR}/kernels.cpp.in" "${source}" @ONLY)
    target_sources(${target} PRIVATE "${source}")
    # A debug or fast-math build of the trainer still gets fast kernels that give the same bits.
    set(flags -O2 -fno-fast-math -fvisibility=default ${${isa}_flags} ${arg_COMPILE_OPTIONS})
    set_source_files_properties("${source}" TARGET_DIRECTORY ${target} PROPERTIES
      COMPILE_OPTIONS "${flags}" SKIP_PRECOMPILE_HEADERS ON SKIP_UNITY_BUILD_INCLUSION ON)
  endforeach()

  target_compile_definitions(${target} PUBLIC SHARDSTEP_DISPATCH)
  # As properties, so that either signature of target_link_libraries stays open to the caller.
  set_property(TARGET ${target} APPEND PROPERTY LINK_LIBRARIES shardstep::shardstep)
  set_property(TARGET ${target} APPEND PROPERTY INTERFACE_LINK_LIBRARIES shardstep::shardstep)
  set_property(TARGET ${target} PROPERTY SHARDSTEP_HAS_KERNELS ON)
endfunction()

function(_shardstep_refuse reason)
  message(FATAL_ERROR "shardstep_add_kernels: ${reason}")
endfunction()

function(_shardstep_check_kernel_target target)
  if(NOT CMAKE_CXX_COMPILER_LOADED)
    _shardstep_refuse("the kernels are C++; add CXX to project(... LANGUAGES)")
  endif()
  if(NOT TARGET ${target})
    _shardstep_refuse("there is no target '${target}'; call add_executable or add_library first")
  endif()
  get_target_property(original ${target} ALIASED_TARGET)
  get_target_property(imported ${target} IMPORTED)
  get_target_property(type ${target} TYPE)
  get_target_property(has_kernels ${target} SHARDSTEP_HAS_KERNELS)
  if(imported OR type MATCHES "^(INTERFACE_LIBRARY|UTILITY)$")
    _shardstep_refuse("'${target}' compiles no sources; name an executable or a compiled library")
  elseif(original)
    _shardstep_refuse("'${target}' is an alias; name '${original}' itself")
  elseif(has_kernels)
    _shardstep_refuse("'${target}' already has kernels; list all rules and precisions in one call")
  endif()
endfunction()

# Turns the caller's words into C++ types. A word that is not built in must be a qualified name, or
# be mentioned in `declarations`, so that a slip is reported here and not by the compiler.
function(_shardstep_kernel_types result kind words declarations)
  cmake_parse_arguments(PARSE_ARGV 4 builtin "" "" "NAMES;TYPES")
  if(words STREQUAL "")
    set(words ${builtin_NAMES})
  endif()
  set(types "")
  foreach(word IN LISTS words)
    list(FIND builtin_NAMES "${word}" index)
    string(REGEX MATCH "^[A-Za-z0-9_]+" identifier "${word}")
    if(index GREATER_EQUAL 0)
      list(GET builtin_TYPES ${index} word)
    elseif(NOT word IN_LIST builtin_TYPES
           AND NOT (word MATCHES "::" AND NOT declarations STREQUAL "")
           AND NOT (identifier AND declarations MATCHES "[^A-Za-z0-9_]${identifier}[^A-Za-z0-9_]"))
      list(JOIN builtin_NAMES ", " choices)
      _shardstep_refuse(
        "unknown ${kind} '${word}'; use ${choices}, or your own type with its header in HEADERS")
    endif()
    list(APPEND types "${word}")
  endforeach()
  list(REMOVE_DUPLICATES types)
  set(${result} "${types}" PARENT_SCOPE)
endfunction()

# The ISAs of cpu/isa.hpp, by the same macros: CMAKE_SYSTEM_PROCESSOR need not match the compiler.
# Oldest first, because where two files define one inline function, the linker keeps the first.
function(_shardstep_kernel_isas result)
  set(CMAKE_REQUIRED_QUIET ON)
  set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
  check_cxx_source_compiles("int main() { return __x86_64__; }" SHARDSTEP_TARGETS_X86_64)
  check_cxx_source_compiles("int main() { return __aarch64__; }" SHARDSTEP_TARGETS_AARCH64)
  if(SHARDSTEP_TARGETS_X86_64)
    set(${result} scalar avx2 avx512 PARENT_SCOPE)
  elseif(SHARDSTEP_TARGETS_AARCH64)
    set(${result} scalar neon PARENT_SCOPE)
  else()
    set(${result} scalar PARENT_SCOPE)
  endif()
endfunction()
