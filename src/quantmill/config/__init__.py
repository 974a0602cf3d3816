"""The config: its models, the expansion of its lists, and reading it from YAML."""
