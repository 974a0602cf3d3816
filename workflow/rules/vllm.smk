rule vllm:
    """Install vLLM, or look at the environment that the config names."""
    output:
        record=record("vllm"),
    log:
        log_of("vllm"),
    localrule: True
    params:
        spec=plan.spec("vllm"),
    shell:
        step("vllm")


rule vllm_load:
    """Load a file in vLLM, or else put it through vLLM's selection of schemes and kernels."""
    input:
        vllm=plan.input("vllm_load", "vllm"),
        weights=plan.input("vllm_load", "weights"),
        file=plan.input("vllm_load", "file"),
    output:
        record=record("vllm_load"),
    log:
        log_of("vllm_load"),
    threads: plan.threads("vllm_load")
    resources:
        **plan.resources("vllm_load"),
    params:
        spec=plan.spec("vllm_load"),
    shell:
        step("vllm_load")


rule vllm_divergence:
    """Compare the likeliest tokens that vLLM reports with the reference's."""
    input:
        vllm=plan.input("vllm_divergence", "vllm"),
        vllm_load=plan.input("vllm_divergence", "vllm_load"),
        weights=plan.input("vllm_divergence", "weights"),
        file=plan.input("vllm_divergence", "file"),
        corpus=plan.input("vllm_divergence", "corpus"),
        reference_scores=plan.input("vllm_divergence", "reference_scores"),
    output:
        record=record("vllm_divergence"),
    log:
        log_of("vllm_divergence"),
    threads: plan.threads("vllm_divergence")
    resources:
        **plan.resources("vllm_divergence"),
    params:
        spec=plan.spec("vllm_divergence"),
    shell:
        step("vllm_divergence")


rule serving:
    """Time vLLM on several requests at once while no other job runs."""
    input:
        vllm=plan.input("serving", "vllm"),
        vllm_load=plan.input("serving", "vllm_load"),
        weights=plan.input("serving", "weights"),
        file=plan.input("serving", "file"),
    output:
        record=record("serving"),
    log:
        log_of("serving"),
    threads: plan.threads("serving")
    resources:
        **plan.resources("serving"),
    params:
        spec=plan.spec("serving"),
    shell:
        step("serving")
