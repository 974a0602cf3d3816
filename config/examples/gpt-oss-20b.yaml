# yaml-language-server: $schema=../schema.json
# gpt-oss-20b, whose experts are released at 4.25 bits, taken to 3 and 2. It has been planned, and not run.
# Its rows of 2880 do not divide into blocks of 256, so no GGUF type takes it below 4 bits. SINQ's groups of 64 do divide them.

models:
  - source: openai/gpt-oss-20b
    config:    # from its config.json, so that `quantmill plan` needs no network; a run ignores it
      architectures: [GptOssForCausalLM]
      model_type: gpt_oss
      num_hidden_layers: 24
      hidden_size: 2880
      intermediate_size: 2880
      num_local_experts: 32
      num_experts_per_tok: 4
      num_attention_heads: 64
      num_key_value_heads: 8
      head_dim: 64
      sliding_window: 128
      vocab_size: 201088
      max_position_embeddings: 131072
      tie_word_embeddings: false
      quantization_config: {quant_method: mxfp4}

variants:
  - {method: [sinq, asinq], bits: [3, 2], group_size: 64, max_memory: 22GiB}

evaluate:
  tasks: [{name: arc_challenge, limit: 500}]
  speed: false    # a SINQ variant is unpacked as it loads, so it runs at its source's speed

gates: {max_task_drop: 0.05}
catalog: {gpus: [RTX 4090], contexts: [8k]}
