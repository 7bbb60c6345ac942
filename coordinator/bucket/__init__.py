"""S3 storage: datasets, assets, updates and checkpoints, and presigned URLs for workers."""
