use rule job as stock with:
    """Quantize the reference with an importance matrix, and read the file back."""
    input:
        plan.inputs("stock", ["engine", "reference", "parity", "imatrix"]),
    output:
        record=paths.RECORD,
        gguf=paths.STOCK_GGUF,
    pathvars:
        job=plan.job("stock"),
    priority: 3


use rule light_job as budget with:
    """Turn a tuned variant's target into bytes. It goes first, so that a bad one is refused before hours of work."""
    input:
        plan.inputs("budget", ["engine", "reference", "projector", "unpadded", "matched"]),
    pathvars:
        job=plan.job("budget"),
    priority: 5


use rule light_job as allocate with:
    """Give each tensor the type that keeps the predicted divergence lowest within the budget."""
    input:
        plan.inputs("allocate", ["budget", "statistics"]),
    output:
        record=paths.RECORD,
        allocation=paths.ALLOCATION,
    pathvars:
        job=plan.job("allocate"),


use rule job as teacher with:
    """Store the reference's last hidden states on the text that `effort: high` trains on."""
    input:
        plan.inputs("teacher", ["engine", "weights", "reference", "parity", "corpus"]),
    output:
        record=paths.RECORD,
        states=directory(paths.TEACHER_STATES),
    pathvars:
        job=plan.job("teacher"),


use rule job as tuned with:
    """Round the reference as allocated, and read the file back."""
    input:
        plan.inputs(
            "tuned",
            [
                "engine",
                "reference",
                "parity",
                "statistics",
                "allocation",
                "weights",
                "corpus",
                "teacher",
                "held_out",
                "reference_scores",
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
        plan.inputs("existing", ["engine", "reference", "parity", "download"]),
    output:
        record=paths.RECORD,
        gguf=paths.EXISTING_GGUF,
    pathvars:
        job=plan.job("existing"),


use rule job as existing_checkpoint with:
    """Take in someone else's safetensors folder, and run a probe text through it."""
    input:
        plan.inputs("existing_checkpoint", ["engine", "weights", "reference", "parity", "download"]),
    output:
        record=paths.RECORD,
        folder=directory(paths.EXISTING_CHECKPOINT),
    pathvars:
        job=plan.job("existing_checkpoint"),


use rule job as existing_mlx with:
    """Take in someone else's MLX folder, and run a probe text through it."""
    input:
        plan.inputs("existing_mlx", ["engine", "weights", "reference", "parity", "download"]),
    output:
        record=paths.RECORD,
        folder=directory(paths.EXISTING_MLX),
    pathvars:
        job=plan.job("existing_mlx"),
