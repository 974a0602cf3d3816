usage:
  mandatory-flags:
    desc: Install quantmill first, as the README says. That brings the Snakemake to use.
    flags: --keep-going
  software-stack-deployment:
    conda: true
    apptainer: true
    apptainer+conda: false
  report: true
