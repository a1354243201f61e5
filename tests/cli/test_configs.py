import os
import subprocess
import sys

import pytest
from omegaconf import OmegaConf

from tests.support.small_runs import REPOSITORY, child_environment, frame_reader_overrides, summary_of, write_table
from vlmx.cli.config import build_job
from vlmx.cli.verbs import VERBS

CONF = REPOSITORY / "conf"
OPTIONS = sorted(f"{path.parent.relative_to(CONF)}={path.stem}" for path in CONF.glob("*/**/*.yaml"))


@pytest.mark.parametrize("option", OPTIONS)
def test_every_shipped_option_composes_and_builds(call, tmp_path, option):
    needs = {"benchmark=custom": [f"benchmark.path={write_table(tmp_path, videos=1)}"]}
    overrides = [*(["model=hybrid"] if option.startswith("model/") else []), option, *needs.get(option, [])]
    shown = call("--cfg", "job", *overrides, "output_dir=out", "data_dir=data", "feature_cache_dir=store")
    assert shown.status == 0, shown.err
    config = OmegaConf.to_container(OmegaConf.create(shown.out.replace("???", "given")), resolve=True)
    job, _ = build_job(config)
    assert job.benchmark.info().name


@pytest.mark.parametrize("verb", VERBS)
@pytest.mark.slow
def test_every_verb_has_help(call, verb):
    shown = call(verb, "--help")
    assert shown.status == 0 and "Usage: vlmx" in shown.out and "== Settings" in shown.out


def test_help_imports_nothing_heavy(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "vlmx", "--help"]
    imports = subprocess.run(command, cwd=tmp_path, env=child_environment(), capture_output=True, text=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "hydra" in imported and not imported & {"torch", "transformers", "mlflow", "av", "scipy", "matplotlib"}
    assert not os.listdir(tmp_path)  # noqa: PTH208


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("frame_cont=4", "Did you mean frame_count?"),
        ("planner.refresh_intervall=2", "Did you mean planner.refresh_interval?"),
        ("+frames=4", "frames is not a setting"),
        ("+model.colour=red", "model.colour is not a setting"),
        ("+shard.size=2", "shard.size is not a setting"),
        ("model=qwen3", "Choose from:"),
        ("benchmark=custom", "benchmark.path is needed"),
        ("frame_count=0", "from 1 to 8192"),
        ("frame_count=2.5", "valid integer"),
        ("frame_count=true", "should be a number"),
        ("frame_count=null", "frame_count=null cannot be used"),
        ("frame_count=2,4", "Add -m"),
        ("benchmark=[tomato,mvbench]", "-m benchmark=tomato,mvbench"),
        ("stop_file=", "stop_file is empty"),
        ("cache_mode=fast", "'sparse'"),
        ("planner.static_threshold=nan", "finite"),
        ("planner.reuse_classes=[moving]", "'static', 'shifted' or 'novel'"),
        ("model.device=gpu", "Choose from: auto"),
        ("model._target_=no.Such", "cannot be imported"),
        ("shard.index=1", "from 0 to 0"),
        ("control=oracle_window", "needs true intervals"),
        ("output_dir=${nothing}", "nothing"),
        ("logger.tracking_uri=.", "is a folder"),
        ("compair", "Did you mean compare?"),
        ("rescore", "runs is needed"),
        ("rescore runs=[nowhere]", "does not exist"),
        ("ui", "no MLflow store"),
        ("-m frame_count=0,-1 logger=none", "out of range"),
        ("-m frame_cont=1,2", "Did you mean frame_count?"),
    ],
)
def test_what_cannot_work_is_refused_in_one_message(call, tmp_path, monkeypatch, arguments, message):
    monkeypatch.setattr("vlmx.backends.local.backend.LocalModel.open", lambda *_: pytest.fail("the model was opened"))
    refused = call(*arguments.split())
    assert refused.status == 2 and message in refused.err and "Traceback" not in refused.err
    if "-m" not in arguments:
        assert len(refused.err.splitlines()) == 1
        assert not (tmp_path / "outputs").exists()


@pytest.mark.parametrize("sweep", [[], ["seed=0", "-m"]])
@pytest.mark.parametrize("name", ["a b,c=d (é)&'x'", "007"])
def test_paths_need_no_hydra_quoting(call, tmp_path, monkeypatch, name, sweep):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / name).mkdir()
    write_table(tmp_path / name, videos=1)
    overrides = frame_reader_overrides(tmp_path, f"~/{name}/questions.jsonl")
    assert call(*overrides, "logger=none", *sweep, f"output_dir={name}").status == 0
    assert summary_of(tmp_path / name / ("run" if sweep else ""))["n_items"] == 2
    assert call("rescore", f"runs={name}").status == 0
