"""Pure functions from rewards and log-probs to a loss."""
