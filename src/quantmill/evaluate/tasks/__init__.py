"""This package measures accuracy on tasks, through lm-eval."""
