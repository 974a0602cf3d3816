# A registered job kind that has no rule of its own gets this one. Its parents and its outputs are its inputs and outputs.

for kind in plan.kinds_without_rule():

    rule:
        name:
            kind.name
        input:
            parents=plan.input(kind.name),
        output:
            record=kind.record,
            files=kind.outputs,
        log:
            kind.log,
        localrule: kind.local
        threads: plan.threads(kind.name)
        resources:
            **plan.resources(kind.name),
        params:
            spec=plan.spec(kind.name),
        shell:
            "{PYTHON} -P -m quantmill.jobs --threads {threads} --gpus {resources.gpu} {params.spec:q}"
