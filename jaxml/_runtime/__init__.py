"""What every fit needs around its mathematics: input, precision, staging and batching."""
