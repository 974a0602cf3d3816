# yaml-language-server: $schema=schema.json
# A small model and small text sets, so that a run takes minutes on two cores. Only `models` is required.

models:                       # a Hub id, id@revision, a local folder, or {name, source, revision}
  - HuggingFaceTB/SmolLM2-135M-Instruct

# Without this block the built-in sets are used, which have 128 and 32 windows of 512 tokens.
corpora:
  calibration:
    sources:
      - {builtin: generated, weight: 2}   # prose, code, maths and chat that the model writes, in many languages
      - {builtin: code}                   # Python's standard library
      - {builtin: docs}
      # - {path: data/notes.txt}          # text, JSON, JSONL, CSV or Parquet; conversations too
      # - {dataset: bigcode/the-stack-smol, split: "train[:512]", field: content}
    samples: 64
    length: 128
  heldout:
    sources:
      - {builtin: code, split: test}
      - {builtin: docs, split: test}
    samples: 16
    length: 256
calibration: calibration

variants:                     # a list expands into one variant for each value
  - {method: stock, type: [Q8_0, Q4_K_M, Q3_K_M]}
  - {method: tuned, match: Q4_K_M}   # no larger than that stock file, and closer to the original; or `bpw`, `size`, `fit`

evaluate:
  divergence: [heldout]
  speed: {prompt: 128, generate: 16, depths: [0], repetitions: 3}   # or false
  # tasks: [arc_easy, {name: hellaswag, limit: 1000}]               # any of lm-eval's
  # long_context: {length: 8k}                                      # what a quantized cache costs

# gates: {max_kld: 0.2}       # a variant beyond this is never recommended

catalog:                      # the hardware to give fit tables and recommendations for
  gpus: [RTX 4090, M4 16GB]
  contexts: [8192]

# The default engine needs no compiler, but is slow. For real work, build llama.cpp for your machine:
# engine: {git: https://github.com/ggml-org/llama.cpp, ref: b9222}
