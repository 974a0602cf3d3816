# Snakemake finds this profile by itself. `--cores N` overrides the first line.
cores: all
keep-going: true         # a failed variant costs only its own row
rerun-incomplete: true
nolock: true             # quantmill has a lock of its own, which ends with its process
rerun-triggers: [mtime, params]   # a job's param covers its settings, its code's version and its parents
