# Install rules and the CPack archive. Nothing in them depends on the architecture.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_DATADIR}/cmake/shardstep)

install(DIRECTORY include/shardstep TYPE INCLUDE)
install(DIRECTORY src DESTINATION ${package_dir})  # Its users compile the C API.
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DATADIR}/doc/shardstep)
install(TARGETS shardstep EXPORT shardstep-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT shardstep-targets NAMESPACE shardstep:: DESTINATION ${package_dir})

write_basic_package_version_file(shardstep-config-version.cmake
  COMPATIBILITY SameMinorVersion ARCH_INDEPENDENT)
install(
  FILES cmake/add_kernels.cmake
        cmake/c_api.cmake
        cmake/components.cmake
        cmake/cuda.cmake
        cmake/dependencies.cmake
        cmake/kernels.cpp.in
        cmake/shardstep-config.cmake
        ${PROJECT_BINARY_DIR}/shardstep-config-version.cmake
  DESTINATION ${package_dir})

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME shardstep-${PROJECT_VERSION})
  set(CPACK_SOURCE_GENERATOR "")
  include(CPack)
endif()
