rule engine:
    """Install llama.cpp or build it, unless the cache has it."""
    output:
        paths.record("engine"),
    log:
        paths.log("engine"),
    localrule: True
    threads: all_cores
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
    threads: all_cores
    params:
        spec=plan.spec("parity"),
    shell:
        step("parity")
