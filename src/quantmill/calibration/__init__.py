"""One calibration serves every method and file format. docs/algorithm.md explains it.

`stages` walks the model forwards and backwards, and `block_statistics` turns what it saw into the factors and losses
that `store` keeps. `allocation` spends a budget by those losses, and `rounding` rounds with those factors.
"""
