"""Running a benchmark, and the folder that records it."""
