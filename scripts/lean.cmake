# llama-cpp-python always builds llama.cpp's `common` library, and never loads it. scripts/install reads this file into
# llama.cpp's project, where a plain variable hides the forced one.
set(LLAMA_BUILD_COMMON OFF)
