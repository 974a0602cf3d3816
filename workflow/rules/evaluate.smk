rule overlap:
    """Warn if an evaluation set shares text with a calibration set."""
    input:
        unpack(plan.inputs("overlap")),
    output:
        paths.record("overlap"),
    log:
        paths.log("overlap"),
    localrule: True
    params:
        spec=plan.spec("overlap"),
    shell:
        step("overlap")


rule reference_scores:
    """Sketch the reference's next-token distributions on an evaluation set."""
    input:
        unpack(plan.inputs("reference_scores")),
    output:
        paths.record("reference_scores"),
        paths.REFERENCE_SCORES,
    log:
        paths.log("reference_scores"),
    threads: plan.threads("reference_scores")
    resources:
        **plan.resources("reference_scores"),
    params:
        spec=plan.spec("reference_scores"),
    shell:
        step("reference_scores")


rule divergence:
    """Compare a variant's next-token distributions with the reference's."""
    input:
        unpack(plan.inputs("divergence")),
    output:
        paths.record("divergence"),
    log:
        paths.log("divergence"),
    group:
        plan.group
    threads: plan.threads("divergence")
    resources:
        **plan.resources("divergence"),
    params:
        spec=plan.spec("divergence"),
    shell:
        step("divergence")


rule speed:
    """Time prefill and decode while no other job runs."""
    input:
        unpack(plan.inputs("speed")),
    output:
        paths.record("speed"),
    log:
        paths.log("speed"),
    threads: plan.threads("speed")
    resources:
        **plan.resources("speed"),
    params:
        spec=plan.spec("speed"),
    shell:
        step("speed")
