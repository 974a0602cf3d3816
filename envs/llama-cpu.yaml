# The default engine. 8646 is the newest conda-forge build known to ship convert_hf_to_gguf.py.
channels:
  - conda-forge
dependencies:
  - llama.cpp ==8646 cpu_mkl_h0393721_0
  - mkl ==2025.3.1
