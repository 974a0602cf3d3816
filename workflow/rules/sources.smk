use rule light_job as engine with:
    """Install llama.cpp or build it, unless the cache has it."""
    input:
        plan.inputs("engine", []),
    pathvars:
        job=plan.job("engine"),
    threads: plan.all_cores


use rule light_job as weights with:
    """Check the model against the engine, then fetch its weights."""
    input:
        plan.inputs("weights", ["engine"]),
    pathvars:
        job=plan.job("weights"),


use rule job as merge with:
    """Merge an adapter into its base model."""
    input:
        plan.inputs("merge", ["weights", "download"]),
    output:
        record=paths.RECORD,
        folder=directory(paths.MERGED),
    pathvars:
        job=plan.job("merge"),


use rule job as convert with:
    """Convert the weights to an unquantized GGUF, and read it back."""
    input:
        plan.inputs("convert", ["engine", "weights"]),
    output:
        record=paths.RECORD,
        gguf=paths.REFERENCE_GGUF,
    pathvars:
        job=plan.job("convert"),


use rule job as link with:
    """Make the source's own safetensors the reference, in a folder of links."""
    input:
        plan.inputs("link", ["weights"]),
    output:
        record=paths.RECORD,
        folder=directory(paths.REFERENCE_FOLDER),
    pathvars:
        job=plan.job("link"),


use rule light_job as outline with:
    """Keep the reference's header, which the catalog's fit tables are computed from."""
    input:
        plan.inputs("outline", ["engine", "reference"]),
    pathvars:
        job=plan.job("outline"),


use rule light_job as config_outline with:
    """Keep the outline of an unconverted model's config, for the fit tables."""
    input:
        plan.inputs("config_outline", ["reference"]),
    pathvars:
        job=plan.job("config_outline"),


use rule job as parity with:
    """Prove that the GGUF has the token ids and logits that transformers gives."""
    input:
        plan.inputs("parity", ["engine", "weights", "reference"]),
    pathvars:
        job=plan.job("parity"),


use rule job as build with:
    """Build llama.cpp for a cluster's CPU nodes or its GPU nodes, before the jobs that need it there."""
    input:
        plan.inputs("build", ["engine"]),
    pathvars:
        job=plan.job("build"),


use rule job as gpu_check with:
    """See that torch, llama.cpp and vLLM can compute on a cluster's GPU node, before any long job is submitted."""
    input:
        plan.inputs("gpu_check", ["engine"]),
    pathvars:
        job=plan.job("gpu_check"),


use rule light_job as download with:
    """Fetch an adapter, or someone else's GGUF."""
    input:
        plan.inputs("download", []),
    pathvars:
        job=plan.job("download"),
