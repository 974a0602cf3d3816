"""`python -m quantmill.jobs SPEC` runs the job whose spec is on the command line."""

from quantmill.jobs import harness

if __name__ == "__main__":
    harness.main()
