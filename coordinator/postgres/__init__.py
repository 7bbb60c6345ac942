"""The authoritative state in Postgres: jobs, iterations, sweeps, members and logs."""
