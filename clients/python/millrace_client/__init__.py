"""The client of a Millrace server. It needs neither torch nor the `millrace` package."""

from millrace_client.client import Client, Event, JobInfo
from millrace_client.errors import ClientError, Refused
from millrace_client.jobfile import JobFile, amend_job, load_job

__all__ = [
    "Client",
    "ClientError",
    "Event",
    "JobFile",
    "JobInfo",
    "Refused",
    "amend_job",
    "load_job",
]
