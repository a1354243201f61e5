"""The path by which `conf/fetch.yaml`, and users' copies of it, name their `_target_`."""

from vlmx.cli.verbs.fetch import chosen_benchmarks

__all__ = ["chosen_benchmarks"]
