"""What is done with finished runs: loading, scoring, predicting, reporting and sweeping."""
