"""The service that samples and rewards groups."""
