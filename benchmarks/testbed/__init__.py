"""Simulating several machines on one, with network namespaces, traffic shaping and CPU quotas."""
