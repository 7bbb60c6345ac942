"""The worker process. `worker` executes each task, and `compute` turns a work unit into an update."""
