# The Makefile reads this file into llama.cpp's project, to shorten the first install.

# llama-cpp-python always builds llama.cpp's `common` library, and never loads it. A plain variable hides the forced one.
set(LLAMA_BUILD_COMMON OFF)

# The arithmetic is all in ggml. Most of libllama only loads a file or lays out a graph, and -O1 compiles that a third
# sooner. What runs for each token keeps -O3.
function(tokenglass_lighten)
    file(GLOB hot "${PROJECT_SOURCE_DIR}/src/*.cpp")
    list(FILTER hot INCLUDE REGEX "/(llama-(batch|context|grammar|graph|kv-cache|sampler|vocab)|unicode)\\.cpp$")
    target_compile_options(llama PRIVATE -O1)
    set_source_files_properties(${hot} TARGET_DIRECTORY llama PROPERTIES COMPILE_OPTIONS -O3)
endfunction()

if(NOT MSVC AND CMAKE_VERSION VERSION_GREATER_EQUAL 3.19)
    cmake_language(DEFER CALL tokenglass_lighten)
endif()
