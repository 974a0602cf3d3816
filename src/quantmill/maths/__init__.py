"""Arrays and numbers in and out, with no I/O."""
