use rule job as stock with:
    """Quantize the reference with an importance matrix, and read the file back."""
    input:
        named_inputs("stock", ["engine", "reference", "parity", "imatrix"]),
    output:
        record=paths.RECORD,
        gguf=paths.STOCK_GGUF,
    pathvars:
        job=plan.job("stock"),
    priority: 2


use rule light_job as budget with:
    """Turn a tuned variant's target into bytes. It goes first, so that a bad one is refused before hours of work."""
    input:
        named_inputs("budget", ["engine", "reference", "projector", "unpadded"]),
    pathvars:
        job=plan.job("budget"),
    priority: 4


use rule light_job as allocate with:
    """Give each tensor the type that keeps the predicted divergence lowest within the budget."""
    input:
        named_inputs("allocate", ["budget", "statistics"]),
    output:
        record=paths.RECORD,
        allocation=paths.ALLOCATION,
    pathvars:
        job=plan.job("allocate"),


use rule job as tuned with:
    """Round the reference as allocated, and read the file back."""
    input:
        named_inputs(
            "tuned",
            [
                "engine",
                "reference",
                "parity",
                "statistics",
                "allocation",
                "weights",
                "corpus",
                "blocks",
                "unpadded",
            ],
        ),
    output:
        record=paths.RECORD,
        gguf=paths.TUNED_GGUF,
    pathvars:
        job=plan.job("tuned"),


use rule job as existing with:
    """Take in someone else's GGUF, and read it back."""
    input:
        named_inputs("existing", ["engine", "reference", "parity", "download"]),
    output:
        record=paths.RECORD,
        gguf=paths.EXISTING_GGUF,
    pathvars:
        job=plan.job("existing"),
