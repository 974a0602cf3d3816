"""This package holds what every job uses while it runs, and the terms of its cost."""
