"""The folder that a prediction writes to: its masks, `review.csv` and `findings.json`."""
