# yaml-language-server: $schema=schema.json
# A small model and small text sets, so that a run takes minutes on two cores. Only `models` is required.

models:                       # a Hub id, id@revision, a local folder, or {name, source, revision}
  - HuggingFaceTB/SmolLM2-135M-Instruct

# These sets are for a quick trial. For real work remove this block, and the `calibration` and `divergence` keys that
# name it. The built-in sets are then used, which follow the hardware and measure seven domains.
corpora:
  calibration:
    sources:
      - {builtin: generated, weight: 2}   # chat, reasoning, code, tool calls and prose that the model writes
      - {builtin: code}                   # Python's standard library
      - {builtin: docs}
      # - {path: data/notes.txt}          # text, JSON, JSONL, CSV or Parquet; conversations too
      # - {dataset: bigcode/the-stack-smol, split: "train[:512]", field: content}
    samples: 32
    length: 128
  heldout:
    sources:
      - {builtin: code, split: test}
      - {builtin: docs, split: test}
    samples: 8
    length: 256
calibration: calibration

variants:                     # a list expands into one variant for each value
  - {method: stock, type: [Q8_0, Q4_K_M]}
  - {method: tuned, match: Q4_K_M}   # no larger than that stock file, and closer to the original; or `bpw`, `size`, `fit`

evaluate:
  divergence: [heldout]
  speed: {prompt: 64, generate: 16, depths: [0], repetitions: 2}    # or false
  # tasks: [arc_easy, {name: hellaswag, limit: 1000}]               # any of lm-eval's
  # long_context: {length: 8k}                                      # what a quantized cache costs

# gates: {max_kld: 0.2}       # a variant beyond this is never recommended

catalog:                      # the hardware to give fit tables and recommendations for
  gpus: [RTX 4090, M4 16GB]
  contexts: [8192]

# Without an `engine` key, llama.cpp is a packaged build, which needs no compiling but is older and slower.
# `engine: {release: latest}` takes upstream's newest release, prebuilt.
