# Snakemake finds this profile by itself, and lays it over any `--profile`. So it holds only what every run needs.
keep-going: true         # a failed variant costs only its own row
nolock: true             # quantmill has a lock of its own, which ends with its process
