"""Rows, their order, and their rendering into prompts."""
