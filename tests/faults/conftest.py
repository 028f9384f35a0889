from tests.system.conftest import job_file  # noqa: F401
