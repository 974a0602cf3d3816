rule sensitivity:
    """Measure what each layer loses at each precision, for the adaptive variants."""
    input:
        unpack(plan.inputs("sensitivity")),
    output:
        paths.record("sensitivity"),
    log:
        paths.log("sensitivity"),
    threads: plan.threads("sensitivity")
    resources:
        **plan.resources("sensitivity"),
    params:
        spec=plan.spec("sensitivity"),
    shell:
        step("sensitivity")


rule checkpoint:
    """Quantize a model into a safetensors folder, a block at a time."""
    input:
        unpack(plan.inputs("checkpoint")),
    output:
        paths.record("checkpoint"),
        directory(paths.CHECKPOINT),
    log:
        paths.log("checkpoint"),
    threads: plan.threads("checkpoint")
    resources:
        **plan.resources("checkpoint"),
    params:
        spec=plan.spec("checkpoint"),
    shell:
        step("checkpoint")


rule reload:
    """Load a safetensors variant in a fresh process, and check it against the model that was saved."""
    input:
        unpack(plan.inputs("reload")),
    output:
        paths.record("reload"),
    log:
        paths.log("reload"),
    threads: plan.threads("reload")
    resources:
        **plan.resources("reload"),
    params:
        spec=plan.spec("reload"),
    shell:
        step("reload")


rule timing:
    """Time a safetensors variant, or its source, in transformers while no other job runs."""
    input:
        unpack(plan.inputs("timing")),
    output:
        paths.record("timing"),
    log:
        paths.log("timing"),
    threads: plan.threads("timing")
    resources:
        **plan.resources("timing"),
    params:
        spec=plan.spec("timing"),
    shell:
        step("timing")


rule fold:
    """Fold a method's scales into the model, and convert that to an unquantized GGUF."""
    input:
        unpack(plan.inputs("fold")),
    output:
        paths.record("fold"),
        paths.FOLDED_GGUF,
    log:
        paths.log("fold"),
    threads: plan.threads("fold")
    resources:
        **plan.resources("fold"),
    params:
        spec=plan.spec("fold"),
    shell:
        step("fold")


rule unpack_gguf:
    """Turn a GGUF source into a transformers folder, for the methods that walk a model's layers."""
    input:
        unpack(plan.inputs("unpack")),
    output:
        paths.record("unpack"),
        directory(paths.UNPACKED),
    log:
        paths.log("unpack"),
    threads: plan.threads("unpack")
    resources:
        **plan.resources("unpack"),
    params:
        spec=plan.spec("unpack"),
    shell:
        step("unpack")
