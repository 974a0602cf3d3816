# Use with `quantmill run --workflow-profile profiles/slurm`, or `--profile`. Set these three. The run's folder,
# QUANTMILL_CACHE and the Hugging Face cache must be shared with the nodes.
default-resources:
  slurm_account: my-account   # remove it if the cluster has no accounts
  slurm_partition: cpu
  gpu_partition: gpu          # without GPUs, the same as above
  # gpu_model: a100           # the type of GPU, if the partition has several
  # gpu_memory_mb: 80000      # of one GPU, which decides how many a large model gets. Default: 40000
  # gpu_account: my-gpu-account  # where GPU time is billed apart. gpu_qos and gpu_constraint work alike.
  # qos: normal
  # max_minutes: 1440         # the time limit of that QOS, and gpu_max_minutes for the GPU jobs' own
  # tmpdir: /scratch/local    # the nodes' own disk, if TMPDIR is not on it
  # exclusive_timing: true    # each speed job takes a whole node, so that no other job disturbs it

executor: slurm
jobs: 50
retries: 2                    # each with twice the memory and time
slurm-status-command: squeue  # sacct needs accounting
latency-wait: 60
keep-going: true
nolock: true
