"""The installed `vlmx` command, which unlike `python -m vlmx` is not given the working folder by Python."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.small_runs import child_environment, write_table

MINE = """\
import vlmx


class SaysA(vlmx.Backend):
    def open(self, settings, benchmark, planner):
        return vlmx.BackendInfo()

    def answer(self, clip, queries):
        return (vlmx.Outcome(item_id=query.item_id, prediction=vlmx.Prediction("A")) for query in queries)
"""
SHARDS = ["-m", "shard.index=0,1", "shard.count=2"]


def run_mine(folder, *arguments):
    (folder / "mine.py").write_text(MINE)
    command = [Path(sys.executable).with_name("vlmx"), *arguments, "~model", "++model._target_=mine.SaysA"]
    command += [
        "benchmark=custom",
        f"benchmark.path={write_table(folder, videos=2)}",
        "logger=none",
        "allow_dirty=true",
    ]
    done = subprocess.run(command, cwd=folder, env=child_environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_it_finds_a_module_in_the_working_folder_and_lets_no_stray_file_hide_another(tmp_path):
    for stray in ("random", "av", "scipy"):
        (tmp_path / f"{stray}.py").write_text("raise SystemExit('a stray file was imported')")
    assert "all 4 items" in run_mine(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher", [["joblib", "hydra.launcher.n_jobs=2"], ["submitit_local"]], ids=lambda each: each[0]
)
def test_so_do_a_launchers_workers(tmp_path, launcher):
    shown = run_mine(tmp_path, *SHARDS, f"hydra/launcher={launcher[0]}", *launcher[1:], "hydra.job.chdir=true")
    assert shown.count("subset: 2 of 4 items") == 2
