"""What layers keep for each token, and which request holds which block of it."""
