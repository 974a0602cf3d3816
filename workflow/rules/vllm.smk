use rule light_job as vllm with:
    """Install vLLM, or look at the environment that the config names."""
    input:
        plan.inputs("vllm", []),
    pathvars:
        job=plan.job("vllm"),


use rule job as vllm_load with:
    """Load a file in vLLM, or else put it through vLLM's selection of schemes and kernels."""
    input:
        plan.inputs("vllm_load", ["vllm", "weights", "file"]),
    pathvars:
        job=plan.job("vllm_load"),


use rule job as vllm_divergence with:
    """Compare the likeliest tokens that vLLM reports with the reference's."""
    input:
        plan.inputs("vllm_divergence", ["vllm", "vllm_load", "weights", "file", "corpus", "reference_scores"]),
    pathvars:
        job=plan.job("vllm_divergence"),


use rule timed_job as serving with:
    """Time vLLM on several requests at once while no other job runs."""
    input:
        plan.inputs("serving", ["vllm", "vllm_load", "weights", "file"]),
    pathvars:
        job=plan.job("serving"),
