"""Members' machines: admission, authentication and isolation from each other."""
