"""This package holds what the methods that write a transformers checkpoint have in common."""
