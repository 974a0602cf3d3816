"""What is stored under results/records: job specs, and the result that each job leaves."""
