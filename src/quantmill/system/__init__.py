"""This package talks to the machine, to SLURM and to the Hugging Face Hub."""
