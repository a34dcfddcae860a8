"""Models that were given to `Runtime.add` as objects, and have no files."""
