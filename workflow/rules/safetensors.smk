rule sensitivity:
    """Measure what each layer loses at each precision, for the adaptive variants."""
    input:
        weights=plan.input("sensitivity", "weights"),
        corpus=plan.input("sensitivity", "corpus"),
    output:
        record=record("sensitivity"),
    log:
        log_of("sensitivity"),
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
        weights=plan.input("checkpoint", "weights"),
        corpus=plan.input("checkpoint", "corpus"),
        sensitivity=plan.input("checkpoint", "sensitivity"),
    output:
        record=record("checkpoint"),
        folder=directory(paths.CHECKPOINT),
    log:
        log_of("checkpoint"),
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
        weights=plan.input("reload", "weights"),
        file=plan.input("reload", "file"),
    output:
        record=record("reload"),
    log:
        log_of("reload"),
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
        weights=plan.input("timing", "weights"),
        reference=plan.input("timing", "reference"),
        file=plan.input("timing", "file"),
        reload=plan.input("timing", "reload"),
    output:
        record=record("timing"),
    log:
        log_of("timing"),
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
        engine=plan.input("fold", "engine"),
        weights=plan.input("fold", "weights"),
        reference=plan.input("fold", "reference"),
        parity=plan.input("fold", "parity"),
        corpus=plan.input("fold", "corpus"),
    output:
        record=record("fold"),
        gguf=paths.FOLDED_GGUF,
    log:
        log_of("fold"),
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
        engine=plan.input("unpack", "engine"),
        reference=plan.input("unpack", "reference"),
    output:
        record=record("unpack"),
        folder=directory(paths.UNPACKED),
    log:
        log_of("unpack"),
    threads: plan.threads("unpack")
    resources:
        **plan.resources("unpack"),
    params:
        spec=plan.spec("unpack"),
    shell:
        step("unpack")
