# Every rule inherits from one of the three below. Its `job` path variable, such as "stock/{model}/{variant}", names the
# record, log and benchmark. A rule that declares no output writes only its record.


rule light_job:
    """Other rules inherit from this one if their jobs need one core and little memory."""
    output:
        record=paths.RECORD,
    log:
        paths.LOG,
    pathvars:
        job="light_job",
    priority: 1
    conda:
        "../envs/quantmill.yaml"
    container:
        IMAGE
    resources:
        gpu=0,
    params:
        spec=plan.spec,
    shell:
        plan.command


use rule light_job as timed_job with:
    """Other rules inherit from this one if their jobs measure speed, which Snakemake's sampling would disturb."""
    pathvars:
        job="timed_job",
    priority: 0  # Timing and the chat check go last, so that `make` can name its file first.
    threads: plan.threads
    resources:
        **plan.resources,


use rule timed_job as job with:
    """Most rules inherit from this one. A job reserves what the cost model predicts, and its real use is recorded."""
    benchmark:
        paths.BENCHMARK
    pathvars:
        job="job",
    priority: 1
