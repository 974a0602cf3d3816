rule stock:
    """Quantize the reference with an importance matrix, and read the file back."""
    input:
        engine=plan.input("stock", "engine"),
        reference=plan.input("stock", "reference"),
        parity=plan.input("stock", "parity"),
        imatrix=plan.input("stock", "imatrix"),
    output:
        record=record("stock"),
        gguf=paths.STOCK_GGUF,
    log:
        log_of("stock"),
    priority: 2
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
        engine=plan.input("budget", "engine"),
        reference=plan.input("budget", "reference"),
        projector=plan.input("budget", "projector"),
        unpadded=plan.input("budget", "unpadded"),
    output:
        record=record("budget"),
    log:
        log_of("budget"),
    priority: 4
    localrule: True
    params:
        spec=plan.spec("budget"),
    shell:
        step("budget")


rule allocate:
    """Give each tensor the type that keeps the predicted divergence lowest within the budget."""
    input:
        budget=plan.input("allocate", "budget"),
        statistics=plan.input("allocate", "statistics"),
    output:
        record=record("allocate"),
        allocation=paths.ALLOCATION,
    log:
        log_of("allocate"),
    localrule: True
    params:
        spec=plan.spec("allocate"),
    shell:
        step("allocate")


rule tuned:
    """Round the reference as allocated, and read the file back."""
    input:
        engine=plan.input("tuned", "engine"),
        reference=plan.input("tuned", "reference"),
        parity=plan.input("tuned", "parity"),
        statistics=plan.input("tuned", "statistics"),
        allocation=plan.input("tuned", "allocation"),
        weights=plan.input("tuned", "weights"),
        corpus=plan.input("tuned", "corpus"),
        blocks=plan.input("tuned", "blocks"),
        unpadded=plan.input("tuned", "unpadded"),
    output:
        record=record("tuned"),
        gguf=paths.TUNED_GGUF,
    log:
        log_of("tuned"),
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
        engine=plan.input("existing", "engine"),
        reference=plan.input("existing", "reference"),
        parity=plan.input("existing", "parity"),
        download=plan.input("existing", "download"),
    output:
        record=record("existing"),
        gguf=paths.EXISTING_GGUF,
    log:
        log_of("existing"),
    threads: plan.threads("existing")
    resources:
        **plan.resources("existing"),
    params:
        spec=plan.spec("existing"),
    shell:
        step("existing")
