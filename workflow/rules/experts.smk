use rule job as saliency with:
    """Rank each layer's experts on a calibration set."""
    input:
        plan.inputs("saliency", ["weights", "corpus"]),
    pathvars:
        job=plan.job("saliency"),


use rule job as prune_experts with:
    """Write the model without its least salient experts."""
    input:
        plan.inputs("prune_experts", ["weights", "saliency"]),
    output:
        record=paths.RECORD,
        folder=directory(paths.PRUNED),
    pathvars:
        job=plan.job("prune_experts"),


use rule job as convert_pruned with:
    """Convert the pruned model to an unquantized GGUF, and prove it against transformers."""
    input:
        plan.inputs("convert_pruned", ["engine", "weights", "parity"]),
    output:
        record=paths.RECORD,
        gguf=paths.PRUNED_GGUF,
    pathvars:
        job=plan.job("convert_pruned"),
