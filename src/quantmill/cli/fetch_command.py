"""`quantmill fetch` runs the workflow's `fetch` rule, which does all downloads and nothing else."""

from collections.abc import Sequence

from quantmill.cli import run_command


def fetch(named: Sequence[str], flags: Sequence[str], *, verbose: bool = False) -> int:
    """Fetch what these config files need, with these Snakemake flags, and return the exit status."""
    return run_command.run(named, ["fetch", *flags], verbose=verbose).status
