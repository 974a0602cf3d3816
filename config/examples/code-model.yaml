# yaml-language-server: $schema=../schema.json
# A large code model in INT8 and in mixed precision, each made within 40 GiB of GPU memory.
# It has been planned, and not run.
# Measuring loads each variant whole, over the visible GPUs and then RAM. HumanEval needs bubblewrap.

models:
  - source: Qwen/Qwen2.5-Coder-32B-Instruct
    config:    # the shape of Qwen2.5-32B, so that `quantmill plan` needs no network; a run ignores it
      architectures: [Qwen2ForCausalLM]
      model_type: qwen2
      num_hidden_layers: 64
      hidden_size: 5120
      intermediate_size: 27648
      num_attention_heads: 40
      num_key_value_heads: 8
      vocab_size: 152064
      tie_word_embeddings: false

corpora:
  code:
    sources: [{builtin: code, weight: 3}, {builtin: docs}]    # better still: a `path` to your own repositories
    samples: 128
    length: 1024
  heldout-code: {sources: [{builtin: code, split: test}], samples: 32, length: 1024}
calibration: code

variants:
  - {method: int8, activations: [false, true], max_memory: 40GiB}
  - {method: adaptive, bpw: [6, 8], max_memory: 40GiB}

evaluate:
  divergence: [heldout-code]
  tasks: [{name: humaneval, chat_template: true}]
  execute_code: true
  speed: {prompt: 512, generate: 128}    # in transformers, of the source and of each variant

gates: {max_task_drop: 0.02}
catalog: {gpus: [A100 PCIe 80GB], contexts: [8192, 32k]}
