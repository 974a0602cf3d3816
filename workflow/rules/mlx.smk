use rule job as mlx with:
    """Quantize a model into a folder for mlx-lm, a block at a time."""
    input:
        plan.inputs("mlx", ["weights", "corpus", "statistics", "sensitivity", "blocks"]),
    output:
        record=paths.RECORD,
        folder=directory(paths.MLX),
    pathvars:
        job=plan.job("mlx"),


use rule job as mlx_check with:
    """Load an MLX variant in mlx-lm, and check it against the model that was saved."""
    input:
        plan.inputs("mlx_check", ["file"]),
    pathvars:
        job=plan.job("mlx_check"),
