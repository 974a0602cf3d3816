"""A backend runs the file of a job on one of the runtimes, and estimates what that takes."""
