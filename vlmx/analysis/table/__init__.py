"""A paper's table: models as rows, and benchmarks, groups or metrics as columns."""
