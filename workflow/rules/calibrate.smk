use rule light_job as documents with:
    """Draw a corpus's documents from its files and datasets."""
    input:
        plan.inputs("documents", []),
    output:
        record=paths.RECORD,
        documents=paths.DOCUMENTS,
    pathvars:
        job=plan.job("documents"),


use rule job as corpus with:
    """Cut the documents into windows of a model's tokens, and generate the rest."""
    input:
        plan.inputs("corpus", ["documents", "weights", "engine", "reference", "parity"]),
    output:
        record=paths.RECORD,
        corpus=paths.CORPUS,
    pathvars:
        job=plan.job("corpus"),
    priority: 2


use rule job as imatrix with:
    """Measure the importance matrix on a calibration set."""
    input:
        plan.inputs("imatrix", ["engine", "reference", "parity", "corpus"]),
    output:
        record=paths.RECORD,
        imatrix=paths.IMATRIX,
    pathvars:
        job=plan.job("imatrix"),
    priority: 2


use rule job as calibrate with:
    """Walk the model's layers, for the Hessians and sensitivities that all its calibrated variants share."""
    input:
        plan.inputs(
            "calibrate", ["engine", "weights", "reference", "parity", "corpus", "hidden", "gradients", "blocks"]
        ),
    output:
        record=paths.RECORD,
        statistics=directory(paths.STATISTICS),
    pathvars:
        job=plan.job("calibrate"),


use rule job as shared_imatrix with:
    """Take an importance matrix from the statistics of a tuned calibration."""
    input:
        plan.inputs("shared_imatrix", ["engine", "reference", "parity", "corpus", "statistics"]),
    output:
        record=paths.RECORD,
        imatrix=paths.SHARED_IMATRIX,
    pathvars:
        job=plan.job("shared_imatrix"),
