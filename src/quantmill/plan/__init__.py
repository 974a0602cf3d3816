"""This package turns a config into jobs, and decides which of them must run."""
