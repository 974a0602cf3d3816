# docs/benchmarks.md has the results. Run it with `quantmill run --configfile`, beside a build of llama.cpp in ./llama.cpp.
models:
  - {source: HuggingFaceTB/SmolVLM-256M-Instruct, name: text-only, projectors: [F16]}
  - {source: HuggingFaceTB/SmolVLM-256M-Instruct, name: with-images, projectors: [F16], calibration_images: 8}
engine: {path: ./llama.cpp}
corpora:
  short: {sources: [{builtin: docs}, {builtin: code}], samples: 16}
  text: {sources: [{builtin: docs, split: test}], samples: 4}
calibration: short
variants: [{method: stock, type: Q4_K_M}, {method: tuned, match: Q4_K_M}]
evaluate: {divergence: [text], images: 8, speed: false, chat: false}
