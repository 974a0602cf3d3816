# These packages build llama.cpp. A group is installed only where the machine lacks that tool.
channels:
  - conda-forge
groups:
  git: [git]
  cmake: [cmake >=3.28]
  ninja: [ninja]
  # CUDA 12.9 accepts GCC up to 14. Programs built against this sysroot run on glibc 2.28 and later, as torch does.
  compiler: [gcc 14.*, gxx 14.*, binutils, "sysroot_{platform} 2.28.*"]
  nvcc: [cuda-version 12.9.*, cuda-nvcc, cuda-cudart-dev, libcublas-dev, cuda-driver-dev]
