"""Running a job's own code, apart from the services."""
