# docs/benchmarks.md has the results. Run it with `quantmill run --configfile`, beside an environment named vllm-env.
models: [{source: HuggingFaceTB/SmolLM2-135M-Instruct, reference: transformers}]
corpora:
  text: {sources: [{builtin: docs, split: test}], samples: 8, length: 256}
calibration: text
variants: [{method: rtn, bits: 4}, {method: fp8}]
evaluate: {divergence: [text], chat: false, speed: {prompt: 32, generate: 8, repetitions: 2}}
vllm: {path: ./vllm-env, options: {enforce_eager: true}}
