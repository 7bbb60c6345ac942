"""Dataset readers, and the order in which a job visits samples."""
