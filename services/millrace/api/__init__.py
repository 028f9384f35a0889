"""The service that stores jobs and serves their results."""
