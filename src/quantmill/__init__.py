"""quantmill turns open-weight language models into a measured catalog of quantized variants."""

from quantmill import paths

SNAKEFILE = paths.bundled("workflow/Snakefile")  # This is the workflow, for Snakemake's `module` and `include`.

__all__ = ["SNAKEFILE"]
