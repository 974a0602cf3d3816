"""This package makes GGUF files with a measured type for each tensor, and rounding that makes up for its errors.

`calibration`, `building` and what they import need only torch and transformers, so they can be tried with no engine.
"""
