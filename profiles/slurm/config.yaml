# Use with `quantmill run --workflow-profile profiles/slurm`, or `--profile`. Set these three. The run's folder,
# QUANTMILL_CACHE and the Hugging Face cache must be shared with the nodes.
default-resources:
  slurm_account: my-account   # remove it if the cluster has no accounts
  slurm_partition: cpu
  gpu_partition: gpu          # without GPUs, the same as above
  # gpu_model: a100           # the type of GPU, if the partition has several
  # gpu_memory_mb: 80000      # of one GPU, which decides how many a large model gets. Default: 40000

executor: slurm
jobs: 50
retries: 2                    # each with twice the memory and time
slurm-status-command: squeue  # sacct needs accounting
latency-wait: 60
keep-going: true
nolock: true
