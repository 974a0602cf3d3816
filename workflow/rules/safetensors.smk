use rule job as sensitivity with:
    """Predict what each layer loses with each type, for the adaptive and MLX variants."""
    input:
        plan.inputs("sensitivity", ["weights", "statistics"]),
    pathvars:
        job=plan.job("sensitivity"),


use rule job as checkpoint with:
    """Quantize a model into a safetensors folder, a block at a time."""
    input:
        plan.inputs("checkpoint", ["weights", "corpus", "statistics", "sensitivity", "blocks"]),
    output:
        record=paths.RECORD,
        folder=directory(paths.CHECKPOINT),
    pathvars:
        job=plan.job("checkpoint"),


use rule job as reload with:
    """Load a safetensors variant in a fresh process, and check it against the model that was saved."""
    input:
        plan.inputs("reload", ["weights", "file"]),
    pathvars:
        job=plan.job("reload"),


use rule job as fold with:
    """Fold a method's scales into the model, and convert that to an unquantized GGUF."""
    input:
        plan.inputs("fold", ["engine", "weights", "reference", "parity", "corpus", "statistics"]),
    output:
        record=paths.RECORD,
        gguf=paths.FOLDED_GGUF,
    pathvars:
        job=plan.job("fold"),


use rule job as unpack_gguf with:
    """Turn a GGUF source into a transformers folder, for the methods that walk a model's layers."""
    input:
        plan.inputs("unpack", ["engine", "reference"]),
    output:
        record=paths.RECORD,
        folder=directory(paths.UNPACKED),
    pathvars:
        job=plan.job("unpack"),
