# yaml-language-server: $schema=../schema.json
# A mixture of experts with 671B parameters on an RTX 5090 and an RTX 3090. It has been planned, and not run.
# The cards hold the attention and some layers' experts, and the machine's memory the rest.

models:
  - source: deepseek-ai/DeepSeek-V3
    config:    # from its config.json, so that `quantmill plan` needs no network; a run ignores it
      architectures: [DeepseekV3ForCausalLM]
      model_type: deepseek_v3
      num_hidden_layers: 61
      first_k_dense_replace: 3
      hidden_size: 7168
      intermediate_size: 18432
      moe_intermediate_size: 2048
      n_routed_experts: 256
      n_shared_experts: 1
      num_experts_per_tok: 8
      num_attention_heads: 128
      num_key_value_heads: 128
      q_lora_rank: 1536
      kv_lora_rank: 512
      qk_nope_head_dim: 128
      qk_rope_head_dim: 64
      v_head_dim: 128
      vocab_size: 129280
      max_position_embeddings: 163840
      tie_word_embeddings: false
      quantization_config: {quant_method: fp8}

corpora:
  wide:    # 256 experts need more text than the default, or some are never reached
    sources: [{builtin: code}, {builtin: docs}, {dataset: allenai/c4, subset: en, weight: 6}]
    samples: 1024
    length: 512
calibration: wide

variants:
  - {method: stock, type: [Q3_K_M, Q2_K, IQ2_XXS]}

evaluate:
  speed:
    gpu_layers: 62
    cpu_experts: [58, 61]
    tensor_split: [[4, 3], [1, 1]]
    repetitions: 3

engine: {git: https://github.com/ggml-org/llama.cpp, ref: b9222}
catalog: {gpus: [RTX 5090 + RTX 3090], contexts: [8k, 32k]}
