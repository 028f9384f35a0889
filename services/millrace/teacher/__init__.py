"""The service that adds a teacher's log-probs to groups."""
