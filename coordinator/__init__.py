"""Plans, dispatches and commits a job's iterations."""
