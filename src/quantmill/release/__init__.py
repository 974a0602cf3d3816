"""The folders that are published, and their way to the Hub."""
