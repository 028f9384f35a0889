"""The job file's schema, its validation, and the job folder."""
