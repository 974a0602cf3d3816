"""A job runs in this harness, and methods, measurements and backends implement these interfaces."""
