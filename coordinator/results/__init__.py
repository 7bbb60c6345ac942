"""A job's results: evaluation, the output directory, export and publishing."""
