rule mlx_sensitivity:
    """Measure what each matrix of an MLX variant loses with each number of bits."""
    input:
        weights=plan.input("mlx_sensitivity", "weights"),
        corpus=plan.input("mlx_sensitivity", "corpus"),
    output:
        record=record("mlx_sensitivity"),
        moments=paths.MLX_MOMENTS,
    log:
        log_of("mlx_sensitivity"),
    threads: plan.threads("mlx_sensitivity")
    resources:
        **plan.resources("mlx_sensitivity"),
    params:
        spec=plan.spec("mlx_sensitivity"),
    shell:
        step("mlx_sensitivity")


rule mlx:
    """Quantize a model into a folder for mlx-lm, a block at a time."""
    input:
        weights=plan.input("mlx", "weights"),
        corpus=plan.input("mlx", "corpus"),
        sensitivity=plan.input("mlx", "sensitivity"),
    output:
        record=record("mlx"),
        folder=directory(paths.MLX),
    log:
        log_of("mlx"),
    threads: plan.threads("mlx")
    resources:
        **plan.resources("mlx"),
    params:
        spec=plan.spec("mlx"),
    shell:
        step("mlx")


rule mlx_check:
    """Load an MLX variant in mlx-lm, and check it against the model that was saved."""
    input:
        file=plan.input("mlx_check", "file"),
    output:
        record=record("mlx_check"),
    log:
        log_of("mlx_check"),
    threads: plan.threads("mlx_check")
    resources:
        **plan.resources("mlx_check"),
    params:
        spec=plan.spec("mlx_check"),
    shell:
        step("mlx_check")
