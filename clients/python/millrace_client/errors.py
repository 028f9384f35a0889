"""Errors whose message is written for the user."""


class ClientError(Exception):
    """The server cannot be reached, or failed."""


class Refused(ClientError):
    """The job or request cannot be taken as written."""
