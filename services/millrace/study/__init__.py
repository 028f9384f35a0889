"""Studies: the arms of a job, each with several seeds."""
