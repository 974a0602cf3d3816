use rule job as pad with:
    """Write the model with zeros after the channels of its feed-forward layers."""
    input:
        plan.inputs("pad", ["weights"]),
    output:
        record=paths.RECORD,
        folder=directory(paths.PADDED),
    pathvars:
        job=plan.job("pad"),


use rule job as convert_padded with:
    """Convert the padded model to an unquantized GGUF, and prove it against the model without padding."""
    input:
        plan.inputs("convert_padded", ["engine", "weights", "unpadded", "parity"]),
    output:
        record=paths.RECORD,
        gguf=paths.PADDED_GGUF,
    pathvars:
        job=plan.job("convert_padded"),
