"""This package defines what is stored: job specs, the results of jobs, the lock file and the catalog."""
