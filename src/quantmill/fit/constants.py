"""These are the constants of the fit model. The site gets them all by name, so its script holds no copy."""

MIB, GIB = 2**20, 2**30

HEADROOM = 0.85  # A verdict of headroom leaves every device at most this full.
USABLE_TPS = 10  # A file is kept partly in RAM only if it then writes this fast, which is about as fast as people read.
NEARLY_AS_FAST = 0.75  # A file with this share of another's speed is not much slower.
NEAR_LOSSLESS_BPW = 6.5  # Unless they are measured, files from Q6_K up are taken to be as good as the original.
MOST_CARDS = 8  # An alternative has up to this many GPUs.
SYSTEM_RAM_DIVISOR, MOST_SYSTEM_BYTES = 10, 8 * GIB  # The system keeps a tenth of the host's RAM, up to a limit.

CONTEXT_STEP = 256  # llama.cpp rounds each sequence's cache up to a multiple of this.
MICRO_BATCH = 512
POOL_BYTES = 256 * MIB  # A backend allocates about this much outside the buffers that it logs.
PIPELINE_COPIES = 4
PROMPT_CACHE_MIB = 8192  # llama-server keeps this much of earlier conversations in RAM, unless it is told otherwise.
MOST_CHECKPOINTS = 32  # It also keeps this many copies of each sequence's sliding windows and recurrent state.
MOST_SEQUENCES = 256  # llama.cpp refuses more.
SLOW_GPU_CACHES = ("q4_1", "q5_0", "q5_1")  # Default builds for CUDA and ROCm have no attention kernels for these.

VLLM_SHARE, VLLM_BATCH, VLLM_BLOCK = 0.9, 2048, 16
VLLM_OVERHEAD_BYTES = (256 * MIB, 2048 * MIB)  # CUDA graphs and libraries take this much.
VLLM_NCCL_BYTES = 2048 * MIB  # Each of several GPUs takes up to this much more.
VLLM_LARGE_GIB, VLLM_LARGE_BATCH = 70, 8192  # A GPU of this size reads larger batches.

LINK_BYTES_PER_SECOND = 25e9  # This is the rate of PCIe 4.0 x16.
LAYER_SECONDS = 1e-5
ALL_REDUCE_SECONDS = 4e-5  # Each layer that GPUs share takes this much longer.
