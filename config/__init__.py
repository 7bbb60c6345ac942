"""Settings, the job spec and preset jobs."""
