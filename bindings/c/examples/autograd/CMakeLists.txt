# cmake -S . -B build -DCMAKE_PREFIX_PATH=where/tilefold/is/installed && cmake --build build && build/autograd
cmake_minimum_required(VERSION 3.20)
project(autograd LANGUAGES CXX)

find_package(tilefold 0.1 REQUIRED)
option(STATIC "Link tilefold statically" OFF)

add_executable(autograd main.cpp)
target_compile_features(autograd PRIVATE cxx_std_17)
target_link_libraries(autograd PRIVATE $<IF:$<BOOL:${STATIC}>,tilefold::tilefold_static,tilefold::tilefold>)

# Without the CUDA toolkit, the tensors stay in host memory and attention runs on wgpu.
find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  target_compile_definitions(autograd PRIVATE WITH_CUDA)
  target_link_libraries(autograd PRIVATE CUDA::cudart)
endif()
