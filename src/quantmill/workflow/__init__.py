"""This package connects the plan to Snakemake."""
