"""This package holds the tiny models, stand-in services and other helpers that the tests and the benchmarks share."""
