"""What the requests and replies of each model API mean for a run's journal."""
