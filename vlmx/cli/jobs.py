"""One of Hydra's jobs: its name and folder, and how it reports back to the process that launched it."""

import json
import logging
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from vlmx.backends.device import claim_gpu
from vlmx.cli.config import key_declarations
from vlmx.cli.run import JobResult, execute
from vlmx.cli.terminal import show_progress_messages
from vlmx.core.declared import Effect
from vlmx.core.errors import UsageError
from vlmx.core.secrets import without_secrets
from vlmx.runs.folder.files import write_json
from vlmx.runs.folder.sweep import cell_folder_name, read_sweep

logger = logging.getLogger(__name__)

# A launcher's workers may be on other machines, so they report through files in the sweep's folder.
REPORTS = ".jobs"


def run_alone(config: DictConfig) -> JobResult:
    return execute(config, Path(config.output_dir), name_for(HydraConfig.get().overrides.task) or None, None)


def run_cell(config: DictConfig) -> None:
    show_progress_messages()
    hydra = HydraConfig.get()
    sweep_folder = Path(hydra.sweep.dir)
    sweep = read_sweep(sweep_folder)
    if sweep is None:
        raise UsageError(f"This job cannot see {sweep_folder}. Put output_dir on a disk that every worker shares.")
    swept = {key: value for key, value in _by_key(hydra.overrides.task).items() if key in sweep["swept_keys"]}
    folder = Path(str(config.output_dir)) if "output_dir" in swept else sweep_folder / cell_folder_name(swept)
    name = " ".join(f"{key}={value}" for key, value in swept.items()) or sweep["name"]
    if "joblib" in hydra.launcher._target_:
        claim_gpu(sweep_folder / REPORTS)
    logger.info("Job %d: %s", hydra.job.num + 1, name)
    result = execute(config, folder, name, sweep)
    if result.error is not None:
        logger.info("Job %d failed; the cause is given at the end.", hydra.job.num + 1)
    write_json(sweep_folder / REPORTS / f"{hydra.job.num:06d}.json", asdict(result))


def reported(sweep_folder: Path) -> list[JobResult]:
    return [JobResult(**json.loads(path.read_text())) for path in sorted((sweep_folder / REPORTS).glob("*.json"))]


def name_for(overrides: Sequence[str]) -> str:
    """The overrides that say what was run, with paths cut to their last part."""
    unnamed = {"hydra", *(key for key, each in key_declarations().items() if Effect.OPERATIONAL in each.effects)}
    named = {key: value for key, value in _by_key(overrides).items() if re.split(r"[./]", key)[0] not in unnamed}
    return " ".join(f"{key}={re.sub(r'[^,]*/(?=[^/,])', '', value)}" for key, value in named.items())


def _by_key(overrides: Sequence[str]) -> dict[str, str]:
    pairs = (without_secrets(override).lstrip("+").partition("=") for override in overrides)
    return {key: re.sub(r"^'([^']*)'$", r"\1", value) for key, _, value in pairs}
