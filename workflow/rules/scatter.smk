# With `scatter`, these jobs do the work of `calibrate`, `tuned`, `checkpoint` and `mlx` by ranges of blocks.


use rule job as forwards with:
    """Pass the calibration windows through a range of blocks."""
    input:
        plan.inputs("forwards", ["engine", "weights", "reference", "parity", "corpus", "hidden"]),
    output:
        record=paths.RECORD,
        hidden=paths.HIDDEN_STATES,
    pathvars:
        job=plan.job("forwards"),


use rule job as backwards with:
    """Pass the gradients of the held-out windows back through a range of blocks, or start them at the head."""
    input:
        plan.inputs("backwards", ["engine", "weights", "reference", "parity", "corpus", "hidden", "gradients"]),
    output:
        record=paths.RECORD,
        gradients=paths.GRADIENTS,
    pathvars:
        job=plan.job("backwards"),


use rule job as calibrate_blocks with:
    """Measure the Hessians and sensitivities of a range of blocks."""
    input:
        plan.inputs("calibrate_blocks", ["engine", "weights", "reference", "parity", "corpus", "hidden", "gradients"]),
    output:
        record=paths.RECORD,
        statistics=directory(paths.STATISTICS_SHARE),
    pathvars:
        job=plan.job("calibrate_blocks"),


use rule job as round_blocks with:
    """Round the tensors of a range of blocks as allocated."""
    input:
        plan.inputs("round_blocks", ["engine", "reference", "parity", "statistics", "allocation"]),
    output:
        record=paths.RECORD,
        tensors=paths.TUNED_SHARE,
    pathvars:
        job=plan.job("round_blocks"),


use rule job as round_layers with:
    """Round the layers of a range of blocks for a safetensors or MLX variant."""
    input:
        plan.inputs("round_layers", ["weights", "statistics", "sensitivity"]),
    output:
        record=paths.RECORD,
        layers=directory(paths.LAYERS_SHARE),
    pathvars:
        job=plan.job("round_layers"),
