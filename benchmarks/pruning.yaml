# docs/benchmarks.md has the results, and pruning.py the commands. The folder needs a build of llama.cpp and the two texts.
models: [ibm-granite/granite-3.1-1b-a400m-instruct]
engine: {path: ./llama.cpp}
corpora:
  ranking: {sources: [{path: calibration-c4.txt}, {builtin: code}], samples: 32}
  prose: {sources: [{path: wikitext2-test.txt}], samples: 4}
  code: {sources: [{builtin: code, split: test}], samples: 4}
calibration: ranking
variants: [{method: stock, type: Q4_K_M, prune_experts: 0.25}]
evaluate: {divergence: [prose, code], speed: false, chat: false}
