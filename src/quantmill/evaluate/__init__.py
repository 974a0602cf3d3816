"""This package holds the measurements of a file, and the checks that it was converted and saved correctly."""
