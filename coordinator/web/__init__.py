"""The REST API and the dashboard. `app` is the entry point."""
