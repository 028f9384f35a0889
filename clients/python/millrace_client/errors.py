"""Errors whose message is written for the user."""


class ClientError(Exception):
    """The server failed."""


class Unreachable(ClientError):
    """The server cannot be reached."""


class Refused(ClientError):
    """The job or request cannot be taken as written."""


class Missing(Refused):
    """The server has no such job or file."""
