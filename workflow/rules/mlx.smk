use rule job as mlx_sensitivity with:
    """Measure what each matrix of an MLX variant loses with each number of bits."""
    input:
        named_inputs("mlx_sensitivity", ["weights", "corpus"]),
    output:
        record=paths.RECORD,
        moments=paths.MLX_MOMENTS,
    pathvars:
        job=plan.job("mlx_sensitivity"),


use rule job as mlx with:
    """Quantize a model into a folder for mlx-lm, a block at a time."""
    input:
        named_inputs("mlx", ["weights", "corpus", "sensitivity"]),
    output:
        record=paths.RECORD,
        folder=directory(paths.MLX),
    pathvars:
        job=plan.job("mlx"),


use rule job as mlx_check with:
    """Load an MLX variant in mlx-lm, and check it against the model that was saved."""
    input:
        named_inputs("mlx_check", ["file"]),
    pathvars:
        job=plan.job("mlx_check"),
