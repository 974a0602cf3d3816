rule documents:
    """Draw a corpus's documents from its files and datasets."""
    output:
        paths.record("documents"),
        paths.DOCUMENTS,
    log:
        paths.log("documents"),
    localrule: True
    params:
        spec=plan.spec("documents"),
    shell:
        step("documents")


rule corpus:
    """Cut the documents into windows of a model's tokens, and generate the rest."""
    input:
        unpack(plan.inputs("corpus")),
    output:
        paths.record("corpus"),
        paths.CORPUS,
    log:
        paths.log("corpus"),
    threads: plan.threads("corpus")
    resources:
        **plan.resources("corpus"),
    params:
        spec=plan.spec("corpus"),
    shell:
        step("corpus")


rule imatrix:
    """Measure the importance matrix on a calibration set."""
    input:
        unpack(plan.inputs("imatrix")),
    output:
        paths.record("imatrix"),
        paths.IMATRIX,
    log:
        paths.log("imatrix"),
    threads: plan.threads("imatrix")
    resources:
        **plan.resources("imatrix"),
    params:
        spec=plan.spec("imatrix"),
    shell:
        step("imatrix")


rule calibrate:
    """Walk the model's layers, for the Hessians and sensitivities that all its tuned variants share."""
    input:
        unpack(plan.inputs("calibrate")),
    output:
        paths.record("calibrate"),
        directory(paths.STATISTICS),
    log:
        paths.log("calibrate"),
    threads: plan.threads("calibrate")
    resources:
        **plan.resources("calibrate"),
    params:
        spec=plan.spec("calibrate"),
    shell:
        step("calibrate")
