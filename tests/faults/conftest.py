from tests.system.conftest import env, job_file  # noqa: F401
