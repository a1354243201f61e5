"""The verbs. Each has a root config `conf/VERB.yaml`. `run` goes through `cli.launch`; each other has a `main` here.

That function takes the config's keys as keyword arguments, checked against its annotations, with every `_target_`
built. It returns the exit status, or None for 0. A verb that takes a sweep as a whole has `main_for_all` instead, which
is given every cell's config.
"""

VERBS = {
    "run": "Evaluate a model on a benchmark (the default)",
    "fetch": "Download a benchmark",
    "check": "Verify a run's videos and device, and estimate its time",
    "manifest": "Freeze dev and holdout slices",
    "find": "Search one video by text",
    "compare": "Paired comparison of runs",
    "select": "Choose a policy from a dev sweep",
    "report": "Write the HTML report and the figures",
    "show": "Everything that the model got and said for one item",
    "table": "Models by benchmarks, as CSV, Markdown or LaTeX",
    "rescore": "Score runs again, without the model",
    "export": "Write a leaderboard submission",
    "merge": "Join shards into one run a cell",
    "log": "Send run folders to MLflow",
    "ui": "Open MLflow on the store",
    "cache": "Show or trim the store of frames, features and answers",
}

_EXAMPLES = """\
  vlmx                                                   the demo
  vlmx benchmark=custom benchmark.path=questions.jsonl   your own questions
  vlmx -m planner.refresh_interval=0,2,4                 a sweep
  vlmx compare runs=[outputs/first,outputs/second]
  vlmx VERB --help                                       a verb's settings
  vlmx model=qwen --cfg job                              the config, without running"""


def usage(verb: str) -> str:
    if verb != "run":
        return f"Usage: vlmx {verb} [key=value ...]\n\n{VERBS[verb]}.\n"
    verbs = "\n".join(f"  {name:<9} {job}" for name, job in VERBS.items())
    return f"Usage: vlmx [VERB] [-m] [key=value ...]\n\n== Verbs ==\n\n{verbs}\n\n== Examples ==\n\n{_EXAMPLES}\n"
