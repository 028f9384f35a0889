"""The service that runs the policy's programs, for workers that may not make a sandbox."""
