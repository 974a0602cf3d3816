rule engine:
    """Install llama.cpp or build it, unless the cache has it."""
    output:
        paths.record("engine"),
    log:
        paths.log("engine"),
    localrule: True
    threads: plan.threads("engine")
    params:
        spec=plan.spec("engine"),
    shell:
        step("engine")


rule weights:
    """Check the model against the engine, then fetch its weights."""
    input:
        unpack(plan.inputs("weights")),
    output:
        paths.record("weights"),
    log:
        paths.log("weights"),
    localrule: True
    params:
        spec=plan.spec("weights"),
    shell:
        step("weights")


rule convert:
    """Convert the weights to an unquantized GGUF, and read it back."""
    input:
        unpack(plan.inputs("convert")),
    output:
        paths.record("convert"),
        paths.REFERENCE_GGUF,
    log:
        paths.log("convert"),
    threads: plan.threads("convert")
    resources:
        **plan.resources("convert"),
    params:
        spec=plan.spec("convert"),
    shell:
        step("convert")


rule outline:
    """Keep the reference's header, which the catalog's fit tables are computed from."""
    input:
        unpack(plan.inputs("outline")),
    output:
        paths.record("outline"),
    log:
        paths.log("outline"),
    localrule: True
    params:
        spec=plan.spec("outline"),
    shell:
        step("outline")


rule parity:
    """Prove that the GGUF has the token ids and logits that transformers gives."""
    input:
        unpack(plan.inputs("parity")),
    output:
        paths.record("parity"),
    log:
        paths.log("parity"),
    threads: plan.threads("parity")
    resources:
        **plan.resources("parity"),
    params:
        spec=plan.spec("parity"),
    shell:
        step("parity")


rule build:
    """Build llama.cpp on one kind of a cluster's nodes, before the jobs that need it there."""
    input:
        unpack(plan.inputs("build")),
    output:
        paths.record("build"),
    log:
        paths.log("build"),
    threads: plan.threads("build")
    resources:
        **plan.resources("build"),
    params:
        spec=plan.spec("build"),
    shell:
        step("build")


rule download:
    """Fetch someone else's GGUF."""
    output:
        paths.record("download"),
    log:
        paths.log("download"),
    localrule: True
    params:
        spec=plan.spec("download"),
    shell:
        step("download")
