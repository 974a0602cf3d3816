"""Whether a file fits some hardware, and how fast it runs there. catalog/assets/model.js repeats the arithmetic."""
