use rule light_job as task_data with:
    """Fetch a task's datasets where the network is, and check its prompts."""
    input:
        plan.inputs("task_data", []),
    output:
        record=paths.RECORD,
        data=directory(paths.TASK_DATA),
    pathvars:
        job=plan.job("task_data"),


use rule job as task with:
    """Score a file on an lm-eval task."""
    input:
        plan.inputs("task", ["engine", "weights", "file", "reload", "parity", "data", "vllm", "vllm_load"]),
    output:
        record=paths.RECORD,
        scores=paths.TASK_ITEMS,
    pathvars:
        job=plan.job("task"),


use rule job as solve with:
    """Let a file write its solutions to a code task."""
    input:
        plan.inputs("solve", ["engine", "weights", "file", "reload", "parity", "data", "vllm", "vllm_load"]),
    output:
        record=paths.RECORD,
        solutions=paths.SOLUTIONS,
    pathvars:
        job=plan.job("solve"),


use rule job as execute with:
    """Test those solutions in the sandbox."""
    input:
        plan.inputs("execute", ["solutions"]),
    output:
        record=paths.RECORD,
        outcomes=paths.OUTCOMES,
    pathvars:
        job=plan.job("execute"),


use rule job as long_context with:
    """Measure divergence by position and retrieval by depth, with one type of cache."""
    input:
        plan.inputs("long_context", ["engine", "file", "outline", "corpus", "reference_scores"]),
    pathvars:
        job=plan.job("long_context"),


use rule job as chat with:
    """Check that a file is prompted as its source is, and stops at the end of its turn."""
    input:
        plan.inputs("chat", ["engine", "weights", "file", "reload", "parity"]),
    pathvars:
        job=plan.job("chat"),
    priority: 0
    group:
        plan.group


use rule job as assistant with:
    """Have a file answer chat and tool prompts, for comparison with the reference."""
    input:
        plan.inputs("assistant", ["engine", "weights", "file", "reload", "parity"]),
    pathvars:
        job=plan.job("assistant"),
