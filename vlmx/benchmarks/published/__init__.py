"""What the published benchmarks share: their sources, their tables and their submissions."""
