use rule job as projector with:
    """Convert a multimodal model's projector. It goes first, so that a refusal comes early."""
    input:
        plan.inputs("projector", ["engine", "weights"]),
    output:
        record=paths.RECORD,
        gguf=paths.PROJECTOR,
    pathvars:
        job=plan.job("projector"),
    priority: 5


use rule job as image_check with:
    """Prove the reference and its projector against transformers, on an image."""
    input:
        plan.inputs("image_check", ["engine", "weights", "reference", "parity", "projector"]),
    pathvars:
        job=plan.job("image_check"),
    priority: 3


use rule job as image_scores with:
    """Encode the test images, and sketch the reference's distributions on their captions."""
    input:
        plan.inputs("image_scores", ["engine", "weights", "reference", "parity", "projector", "check"]),
    output:
        record=paths.RECORD,
        scores=directory(paths.IMAGE_SCORES),
    pathvars:
        job=plan.job("image_scores"),


use rule job as images with:
    """Compare a file's distributions on those captions with the reference's."""
    input:
        plan.inputs("images", ["engine", "file", "projector", "scores"]),
    pathvars:
        job=plan.job("images"),
