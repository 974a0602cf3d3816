# yaml-language-server: $schema=../schema.json
# A ladder of stock types for a small real model. It has been run, on an engine built from source.

models:
  - ibm-granite/granite-4.0-350m

corpora:
  calibration:
    sources: [{builtin: generated, weight: 2}, {builtin: code}, {builtin: docs}]
    samples: 64
    length: 256
  heldout:
    sources: [{builtin: generated, split: test, weight: 2}, {builtin: code, split: test}, {builtin: docs, split: test}]
    samples: 32
    length: 256
calibration: calibration

variants:
  - {method: stock, type: [Q8_0, Q6_K, Q4_K_M, IQ4_XS, Q3_K_M, Q2_K]}

evaluate:
  divergence: [heldout]
  speed: {prompt: 256, generate: 64, depths: [0, 1024], repetitions: 3}

# The default engine is several times slower than one built for the machine, which needs CMake and a C++ compiler:
# engine: {git: https://github.com/ggml-org/llama.cpp, ref: b9222}
