rule task_data:
    """Fetch a task's datasets where the network is, and check its prompts."""
    input:
        plan.input("task_data"),  # It has none, but Snakemake learns here whether the job is due.
    output:
        record=record("task_data"),
        data=directory(paths.TASK_DATA),
    log:
        log_of("task_data"),
    localrule: True
    params:
        spec=plan.spec("task_data"),
    shell:
        step("task_data")


rule task:
    """Score a file on an lm-eval task."""
    input:
        engine=plan.input("task", "engine"),
        weights=plan.input("task", "weights"),
        file=plan.input("task", "file"),
        reload=plan.input("task", "reload"),
        parity=plan.input("task", "parity"),
        data=plan.input("task", "data"),
        vllm=plan.input("task", "vllm"),
        vllm_load=plan.input("task", "vllm_load"),
    output:
        record=record("task"),
        scores=paths.TASK_ITEMS,
    log:
        log_of("task"),
    threads: plan.threads("task")
    resources:
        **plan.resources("task"),
    params:
        spec=plan.spec("task"),
    shell:
        step("task")


rule solve:
    """Let a file write its solutions to a code task."""
    input:
        engine=plan.input("solve", "engine"),
        weights=plan.input("solve", "weights"),
        file=plan.input("solve", "file"),
        reload=plan.input("solve", "reload"),
        parity=plan.input("solve", "parity"),
        data=plan.input("solve", "data"),
        vllm=plan.input("solve", "vllm"),
        vllm_load=plan.input("solve", "vllm_load"),
    output:
        record=record("solve"),
        solutions=paths.SOLUTIONS,
    log:
        log_of("solve"),
    threads: plan.threads("solve")
    resources:
        **plan.resources("solve"),
    params:
        spec=plan.spec("solve"),
    shell:
        step("solve")


rule execute:
    """Test those solutions in the sandbox."""
    input:
        solutions=plan.input("execute", "solutions"),
    output:
        record=record("execute"),
        outcomes=paths.OUTCOMES,
    log:
        log_of("execute"),
    threads: plan.threads("execute")
    resources:
        **plan.resources("execute"),
    params:
        spec=plan.spec("execute"),
    shell:
        step("execute")


rule long_context:
    """Measure divergence by position and retrieval by depth, with one type of cache."""
    input:
        engine=plan.input("long_context", "engine"),
        file=plan.input("long_context", "file"),
        outline=plan.input("long_context", "outline"),
        corpus=plan.input("long_context", "corpus"),
        reference_scores=plan.input("long_context", "reference_scores"),
    output:
        record=record("long_context"),
    log:
        log_of("long_context"),
    threads: plan.threads("long_context")
    resources:
        **plan.resources("long_context"),
    params:
        spec=plan.spec("long_context"),
    shell:
        step("long_context")


rule chat:
    """Check that a file is prompted as its source is, and stops at the end of its turn."""
    input:
        engine=plan.input("chat", "engine"),
        weights=plan.input("chat", "weights"),
        file=plan.input("chat", "file"),
        reload=plan.input("chat", "reload"),
        parity=plan.input("chat", "parity"),
    output:
        record=record("chat"),
    log:
        log_of("chat"),
    group:
        plan.group
    threads: plan.threads("chat")
    resources:
        **plan.resources("chat"),
    params:
        spec=plan.spec("chat"),
    shell:
        step("chat")


rule assistant:
    """Have a file answer chat and tool prompts, for comparison with the reference."""
    input:
        engine=plan.input("assistant", "engine"),
        weights=plan.input("assistant", "weights"),
        file=plan.input("assistant", "file"),
        reload=plan.input("assistant", "reload"),
        parity=plan.input("assistant", "parity"),
    output:
        record=record("assistant"),
    log:
        log_of("assistant"),
    threads: plan.threads("assistant")
    resources:
        **plan.resources("assistant"),
    params:
        spec=plan.spec("assistant"),
    shell:
        step("assistant")
