"""Running many jobs: launching them, sharing the workers among them, and monitoring health."""
