models:
- source: HuggingFaceTB/SmolLM2-135M-Instruct
  imatrix: shared
  metadata:
    general.quantized_by: example
corpora:
  calibration:
    sources:
    - builtin: generated
      weight: 2.0
    - builtin: code
    - builtin: docs
    samples: 64
    length: 128
  heldout:
    sources:
    - builtin: code
      split: test
    - builtin: docs
      split: test
    samples: 16
    length: 256
calibration: calibration
variants:
- method:
  - stock
  type:
  - Q8_0
  - Q4_K_M
  - Q3_K_M
- method:
  - tuned
  match:
  - Q4_K_M
evaluate:
  divergence:
  - heldout
  speed:
    prompt: 128
    generate: 16
    depths:
    - 0
    repetitions: 3
catalog:
  gpus:
  - RTX 4090
  - M4 16GB
  contexts:
  - 8192
publish:
  owner: example
  withhold:
  - calibration
  - heldout
carried: null
