rule pad:
    """Write the model with zeros after the channels of its feed-forward layers."""
    input:
        weights=plan.input("pad", "weights"),
    output:
        record=record("pad"),
        folder=directory(paths.PADDED),
    log:
        log_of("pad"),
    threads: plan.threads("pad")
    resources:
        **plan.resources("pad"),
    params:
        spec=plan.spec("pad"),
    shell:
        step("pad")


rule convert_padded:
    """Convert the padded model to an unquantized GGUF, and prove it against the model without padding."""
    input:
        engine=plan.input("convert_padded", "engine"),
        weights=plan.input("convert_padded", "weights"),
        unpadded=plan.input("convert_padded", "unpadded"),
        parity=plan.input("convert_padded", "parity"),
    output:
        record=record("convert_padded"),
        gguf=paths.PADDED_GGUF,
    log:
        log_of("convert_padded"),
    threads: plan.threads("convert_padded")
    resources:
        **plan.resources("convert_padded"),
    params:
        spec=plan.spec("convert_padded"),
    shell:
        step("convert_padded")
