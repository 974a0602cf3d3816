# A registered job kind that has no rule of its own gets this one. Its parents and its outputs are its inputs and outputs.

for kind in plan.kinds_without_rule():

    rule:
        name:
            kind.name
        input:
            parents=plan.parents(kind.name),
        output:
            record=paths.RECORD,
            files=kind.outputs,
        log:
            paths.LOG,
        benchmark:
            paths.BENCHMARK
        pathvars:
            job=kind.job_path,
        priority: 1
        conda:
            "../envs/quantmill.yaml"
        container:
            IMAGE
        threads: plan.threads
        resources:
            **plan.resources,
        params:
            spec=plan.spec,
        shell:
            plan.command
