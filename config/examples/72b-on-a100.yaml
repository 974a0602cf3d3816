# yaml-language-server: $schema=../schema.json
# A 72B model for one A100 of 80 GB. It has been planned, and not run.

models:
  - source: Qwen/Qwen2.5-72B-Instruct
    config:    # from its config.json, so that `quantmill plan` needs no network; a run ignores it
      architectures: [Qwen2ForCausalLM]
      model_type: qwen2
      num_hidden_layers: 80
      hidden_size: 8192
      intermediate_size: 29568
      num_attention_heads: 64
      num_key_value_heads: 8
      vocab_size: 152064
      max_position_embeddings: 32768
      tie_word_embeddings: false

variants:
  - {method: stock, type: [Q6_K, Q4_K_M]}
  - {method: tuned, match: Q4_K_M, max_memory: 70GiB}
  - {method: tuned, fit: {gpu: A100 PCIe 80GB, context: 32k}, max_memory: 70GiB}    # the best that leaves room for 32k

evaluate:
  tasks: [{name: arc_challenge}, {name: gsm8k, limit: 250}]
  speed: {depths: [0, 16k]}

engine: {git: https://github.com/ggml-org/llama.cpp, ref: b9222}
catalog: {gpus: [A100 PCIe 80GB], contexts: [8k, 32k]}
