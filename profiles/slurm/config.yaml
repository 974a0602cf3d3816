# Use with `quantmill run --workflow-profile profiles/slurm`. Set the account and the partitions, and size the memory
# and time for your models. The run's folder, QUANTMILL_CACHE and the Hugging Face cache must be shared with the nodes.
executor: slurm
jobs: 50
cores: 16                # for each job that runs the model
latency-wait: 60
keep-going: true
rerun-incomplete: true
nolock: true
rerun-triggers: [mtime, params]

default-resources:
  slurm_account: my-account
  slurm_partition: cpu
  mem_mb: 64000
  runtime: 240           # minutes

set-resources:
  corpus: &gpu
    slurm_partition: gpu
    gpu: 1
  imatrix: *gpu
  calibrate: *gpu
  tuned: *gpu
  sensitivity: *gpu
  checkpoint: *gpu
  reload: *gpu
  fold: *gpu
  reference_scores: *gpu
  divergence: *gpu
  task: *gpu
  solve: *gpu
  long_context: *gpu
  chat: *gpu
  speed: &alone
    <<: *gpu
    slurm_extra: "'--exclusive'"
  timing: *alone
