"""What generates and scores tokens."""
