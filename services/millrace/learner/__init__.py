"""The service that trains, and is the one authority over the job it holds."""
