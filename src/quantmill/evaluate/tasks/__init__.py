"""Task accuracy, through lm-eval."""
