# docs/benchmarks.md has the results. Run it with `quantmill run --configfile`, beside a build of llama.cpp in ./llama.cpp.
models:
  - {source: HuggingFaceTB/SmolLM2-1.7B-Instruct, variants: [{method: stock, type: Q8_0}]}
  - {source: HuggingFaceTB/SmolLM2-135M-Instruct, variants: [{method: stock, type: Q8_0}]}
engine: {path: ./llama.cpp}
evaluate:
  divergence: []
  speed: false
  chat: false
  speculative: [{draft: SmolLM2-135M-Instruct, tokens: 4, generate: 48}]
