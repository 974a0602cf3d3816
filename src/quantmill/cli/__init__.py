"""This package implements the `quantmill` command."""

from quantmill.cli.commands import main

__all__ = ["main"]
