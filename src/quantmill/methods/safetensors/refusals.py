"""The plan and the writer refuse some models in the same words."""

BIASED_EXPERTS = (
    "this model's experts have biases, as gpt-oss's do, and vLLM reads those only as they were released; "
    "serve the source itself, or use sinq, asinq or a GGUF method"
)
NO_OWN_CACHE = "cache_scales: not every attention layer of this model caches keys and values of its own; remove the key"
