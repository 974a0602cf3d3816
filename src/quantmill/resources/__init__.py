"""This package estimates the disk, memory, time and GPUs that jobs need."""
