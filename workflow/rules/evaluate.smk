use rule light_job as overlap with:
    """Warn if an evaluation set shares text with a calibration set."""
    input:
        plan.inputs("overlap", ["corpus", "calibration"]),
    pathvars:
        job=plan.job("overlap"),


use rule job as reference_scores with:
    """Sketch the reference's next-token distributions on an evaluation set."""
    input:
        plan.inputs("reference_scores", ["engine", "reference", "parity", "weights", "outline", "corpus", "walk"]),
    output:
        record=paths.RECORD,
        scores=paths.REFERENCE_SCORES,
    pathvars:
        job=plan.job("reference_scores"),
    priority: 3


use rule job as divergence with:
    """Compare a variant's next-token distributions with the reference's."""
    input:
        plan.inputs("divergence", ["engine", "weights", "file", "reload", "corpus", "reference_scores"]),
    pathvars:
        job=plan.job("divergence"),
    priority: 4  # This and the jobs that lead to it go before calibration and timing, so that figures appear early.
    group:
        plan.group


use rule timed_job as speed with:
    """Time prefill and decode while no other job runs."""
    input:
        plan.inputs("speed", ["engine", "file", "parity"]),
    pathvars:
        job=plan.job("speed"),


use rule timed_job as speculative with:
    """Time llama-server with and without a draft while no other job runs."""
    input:
        plan.inputs("speculative", ["engine", "file", "draft", "parity"]),
    pathvars:
        job=plan.job("speculative"),
