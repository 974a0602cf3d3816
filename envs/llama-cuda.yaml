# The default engine on a machine with an NVIDIA GPU.
channels:
  - conda-forge
dependencies:
  - llama.cpp ==7880 cuda129_heccb243_0
