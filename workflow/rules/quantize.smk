rule stock:
    """Quantize the reference with an importance matrix, and read the file back."""
    input:
        unpack(plan.inputs("stock")),
    output:
        paths.record("stock"),
        paths.STOCK_GGUF,
    log:
        paths.log("stock"),
    threads: plan.threads("stock")
    resources:
        **plan.resources("stock"),
    params:
        spec=plan.spec("stock"),
    shell:
        step("stock")


rule budget:
    """Turn a tuned variant's target into bytes. It goes first, so that a bad one is refused before hours of work."""
    input:
        unpack(plan.inputs("budget")),
    output:
        paths.record("budget"),
    log:
        paths.log("budget"),
    priority: 1
    localrule: True
    params:
        spec=plan.spec("budget"),
    shell:
        step("budget")


rule allocate:
    """Give each tensor the type that keeps the predicted divergence lowest within the budget."""
    input:
        unpack(plan.inputs("allocate")),
    output:
        paths.record("allocate"),
        paths.ALLOCATION,
    log:
        paths.log("allocate"),
    localrule: True
    params:
        spec=plan.spec("allocate"),
    shell:
        step("allocate")


rule tuned:
    """Round the reference as allocated, and read the file back."""
    input:
        unpack(plan.inputs("tuned")),
    output:
        paths.record("tuned"),
        paths.TUNED_GGUF,
    log:
        paths.log("tuned"),
    threads: plan.threads("tuned")
    resources:
        **plan.resources("tuned"),
    params:
        spec=plan.spec("tuned"),
    shell:
        step("tuned")


rule existing:
    """Take in someone else's GGUF, and read it back."""
    input:
        unpack(plan.inputs("existing")),
    output:
        paths.record("existing"),
        paths.EXISTING_GGUF,
    log:
        paths.log("existing"),
    threads: plan.threads("existing")
    resources:
        **plan.resources("existing"),
    params:
        spec=plan.spec("existing"),
    shell:
        step("existing")
