"""Preparing one job and running it to its end. `runner` has the lifecycle of every kind of job."""
