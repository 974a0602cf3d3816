"""This package estimates whether and how fast a file runs on some hardware. catalog/assets/model.js repeats it."""
