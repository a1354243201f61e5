"""Real processes, really killed."""

import random
import resource
import shlex
import signal
import subprocess
import sys
import time

import pytest

from tests.support.small_runs import child_environment, frame_reader_overrides, rows_of, summary_of, write_table

# Without Hydra a run starts in a fraction of a second, so that kills fall inside the work.
PROGRAM = """
import pathlib, vlmx
from tests.support.small_runs import FrameReader
options = vlmx.RunOptions(allow_dirty=True, chunk_size=1)
model = FrameReader(delay_s=0.01, journal=pathlib.Path("journal"))
benchmark = vlmx.Custom(pathlib.Path("../questions.jsonl"))
evaluate = vlmx.evaluate
print("ready", flush=True)
evaluate(benchmark, model, "run", options=options)
"""


def start(folder, *arguments, **options):
    folder.mkdir(exist_ok=True)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *arguments], cwd=folder, env=child_environment(), **pipes, **options)


def finish(process):
    _, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors


def asked(folder):
    return len((folder / "journal").read_text().split()) if (folder / "journal").exists() else 0


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)


@pytest.mark.slow
def test_twenty_hard_kills_end_in_the_rows_of_an_unbroken_run(tmp_path):
    write_table(tmp_path, videos=20, questions=6)
    unbroken, broken, rng = tmp_path / "unbroken", tmp_path / "broken", random.Random(0)
    finish(start(unbroken, "-c", PROGRAM))
    for kill in range(20):
        target, process = asked(broken) + rng.randint(1, 4), start(broken, "-c", PROGRAM)
        process.stdout.readline()
        if kill % 4:  # the others fall while the folder is being opened
            wait_until(lambda target=target: asked(broken) >= target, process)
        time.sleep(rng.uniform(0, 0.03))
        process.kill()
        process.communicate()
        assert process.returncode == -signal.SIGKILL
    finish(start(broken, "-c", PROGRAM))
    assert rows_of(broken / "run") == rows_of(unbroken / "run")
    assert summary_of(broken / "run")["metrics"] == summary_of(unbroken / "run")["metrics"]
    assert asked(broken) <= 120 + 20  # at most the one item in flight at each kill


@pytest.mark.slow
def test_a_full_disk_loses_nothing(tmp_path):
    write_table(tmp_path, videos=5, questions=4)
    unbroken, full = tmp_path / "unbroken", tmp_path / "full"
    finish(start(unbroken, "-c", PROGRAM))
    # A limit on file size fails a write part-way, as a full disk does.
    process = start(full, "-c", PROGRAM, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000)))
    assert "Its finished rows are safe" in process.communicate()[1]
    assert 0 < asked(full) < 20
    finish(start(full, "-c", PROGRAM))
    assert rows_of(full / "run") == rows_of(unbroken / "run")
    assert asked(full) <= 21


def statuses(folder):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{folder}/outputs/mlflow.db")
    return [run.info.status for run in client.search_runs([client.get_experiment_by_name("vlmx").experiment_id])]


@pytest.mark.parametrize(("number", "sweep"), [(signal.SIGINT, []), (signal.SIGTERM, ["-m", "seed=0,1"])])
@pytest.mark.slow
def test_a_signal_stops_cleanly_and_the_printed_command_resumes(tmp_path, call, number, sweep):
    overrides = frame_reader_overrides(tmp_path, write_table(tmp_path, questions=4))
    arguments = ["-m", "vlmx", *overrides, "model.journal=journal", "model.delay_s=0.1", *sweep]
    process = start(tmp_path, *arguments, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    wait_until(lambda: asked(tmp_path) >= 3, process)
    process.send_signal(number)
    errors = process.communicate(timeout=120)[1]
    assert process.returncode == 128 + number and "Traceback" not in errors
    assert statuses(tmp_path) == ["KILLED"] * (2 if sweep else 1)

    assert call(*shlex.split(errors.splitlines()[-1])[3:]).status == 0
    assert asked(tmp_path) <= (25 if sweep else 13)
    assert statuses(tmp_path) == ["FINISHED"] * (3 if sweep else 1)


@pytest.mark.slow
def test_runs_whose_joblib_workers_were_killed_are_closed_and_logged(tmp_path):
    overrides = frame_reader_overrides(tmp_path, write_table(tmp_path, questions=40))
    arguments = ["-m", *overrides, "model.delay_s=0.5", "seed=0,1", "output_dir=sweep"]
    arguments += ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
    process, cells = start(tmp_path, "-m", "vlmx", *arguments), [tmp_path / f"sweep/seed-{seed}" for seed in (0, 1)]
    files = [cell / "results.jsonl" for cell in cells]
    wait_until(lambda: all(file.exists() and file.stat().st_size for file in files), process)
    process.terminate()
    errors = process.communicate(timeout=120)[1]
    assert process.returncode == 143 and f"python -m vlmx {shlex.join(arguments)}\n" in errors
    for cell in cells:
        assert summary_of(cell)["stop_reason"] == "interrupted" and summary_of(cell)["n_items"] == len(rows_of(cell))
    assert statuses(tmp_path) == ["KILLED"] * 3
