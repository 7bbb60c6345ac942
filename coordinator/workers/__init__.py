"""Worker state: the registry, the heartbeats that update it, and each job's pool."""
