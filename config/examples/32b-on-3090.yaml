# yaml-language-server: $schema=../schema.json
# A 32B model for one RTX 3090, with a sweep for the fastest settings. It has been planned, and not run.

models:
  - source: Qwen/Qwen2.5-32B-Instruct
    config:    # from its config.json, so that `quantmill plan` needs no network; a run ignores it
      architectures: [Qwen2ForCausalLM]
      model_type: qwen2
      num_hidden_layers: 64
      hidden_size: 5120
      intermediate_size: 27648
      num_attention_heads: 40
      num_key_value_heads: 8
      vocab_size: 152064
      tie_word_embeddings: false

variants:
  - {method: stock, type: [Q4_K_M, IQ4_XS, Q3_K_M]}
  - {method: tuned, fit: {gpu: RTX 3090, context: 32k, cache_type: q8_0}, max_memory: 22GiB}

evaluate:
  speed:    # every combination that can run is timed
    depths: [0, 8k]
    flash_attention: [true, false]
    micro_batch: [256, 512, 1024]
    cache_type: [f16, q8_0]
    repetitions: 3

engine: {git: https://github.com/ggml-org/llama.cpp, ref: b9222}
catalog: {gpus: [RTX 3090], contexts: [8k, 32k]}
