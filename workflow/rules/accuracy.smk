rule task_data:
    """Fetch a task's datasets where the network is, and check its prompts."""
    output:
        paths.record("task_data"),
        directory(paths.TASK_DATA),
    log:
        paths.log("task_data"),
    localrule: True
    params:
        spec=plan.spec("task_data"),
    shell:
        step("task_data")


rule task:
    """Score a file on an lm-eval task."""
    input:
        unpack(plan.inputs("task")),
    output:
        paths.record("task"),
        paths.TASK_ITEMS,
    log:
        paths.log("task"),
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
        unpack(plan.inputs("solve")),
    output:
        paths.record("solve"),
        paths.SOLUTIONS,
    log:
        paths.log("solve"),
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
        unpack(plan.inputs("execute")),
    output:
        paths.record("execute"),
        paths.OUTCOMES,
    log:
        paths.log("execute"),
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
        unpack(plan.inputs("long_context")),
    output:
        paths.record("long_context"),
    log:
        paths.log("long_context"),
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
        unpack(plan.inputs("chat")),
    output:
        paths.record("chat"),
    log:
        paths.log("chat"),
    group:
        plan.group
    threads: plan.threads("chat")
    resources:
        **plan.resources("chat"),
    params:
        spec=plan.spec("chat"),
    shell:
        step("chat")
