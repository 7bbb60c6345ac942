"""Records and plain values. Nothing here performs I/O."""
