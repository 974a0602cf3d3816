# Every rule inherits from one of the three below. Its `job` path variable, such as "stock/{model}/{variant}", names the
# record, log and benchmark. A rule that declares no output writes only its record.


def named_inputs(kind, roles):
    """Give a job one input for each role of its parents. A job without parents needs this too, to run when it is due."""
    return unpack(plan.inputs(kind, roles))


rule light_job:
    """Other rules inherit from this one if their jobs need one core and little memory."""
    output:
        record=paths.RECORD,
    log:
        paths.LOG,
    pathvars:
        job="light_job",
    resources:
        gpu=0,
    params:
        spec=plan.spec,
    shell:
        COMMAND


use rule light_job as timed_job with:
    """Other rules inherit from this one if their jobs measure speed, which Snakemake's sampling would disturb."""
    pathvars:
        job="timed_job",
    threads: plan.threads
    resources:
        **plan.resources,


use rule timed_job as job with:
    """Most rules inherit from this one. A job reserves what the cost model predicts, and its real use is recorded."""
    benchmark:
        paths.BENCHMARK
    pathvars:
        job="job",
