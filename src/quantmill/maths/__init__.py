"""This package computes on arrays and numbers, and reads and writes nothing."""
