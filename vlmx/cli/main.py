"""The entry point: finds the verb, lets Hydra compose its config, and turns what happens into an exit status."""

import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import hydra
from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from vlmx.cli.arguments import split_verb
from vlmx.cli.hydra_errors import explain
from vlmx.cli.launch import run_jobs
from vlmx.cli.terminal import print_error, show_progress_messages
from vlmx.cli.verbs import usage
from vlmx.core.concurrency import THREAD_NAME
from vlmx.core.errors import Terminated, UsageError, VlmxError

_SIGNALLED = 128


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, _raise_terminated)
    _import_from_working_folder()
    status = run_command(sys.argv[1:])
    if status > _SIGNALLED and any(thread.name.startswith(THREAD_NAME) for thread in threading.enumerate()):
        sys.stdout.flush()
        os._exit(status)  # the run is closed, and Python would wait for a user's backend to finish its clips
    gc.freeze()  # or Python spends seconds, as it exits, collecting what torch and MLflow imported
    sys.exit(status)


def _import_from_working_folder() -> None:
    """So that the console script finds `./mine.py` too. It comes last, so no stray file hides an installed module."""
    with suppress(FileNotFoundError):  # the folder was deleted
        if not sys.flags.safe_path:
            sys.path.append(str(Path.cwd()))


def run_command(arguments: Sequence[str]) -> int:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that Hydra passes errors on to us instead of printing them
    show_progress_messages()
    try:
        return _dispatch(arguments)
    except (HydraException, OmegaConfBaseException) as error:
        print_error(explain(error))
        return 2
    except VlmxError as error:
        print_error(error)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt as interruption:
        return 128 + (signal.SIGTERM if isinstance(interruption, Terminated) else signal.SIGINT)
    except BrokenPipeError:
        return _end_quietly()
    except SystemExit as ending:  # Hydra's way to end after --help
        return ending.code if isinstance(ending.code, int) else 0


def _dispatch(arguments: Sequence[str]) -> int:
    verb, hydra_arguments = split_verb(arguments)
    if {"-h", "--help"} & set(hydra_arguments):
        print(usage(verb))
    compose_and_call = hydra.main(config_path="pkg://vlmx.conf", config_name=verb, version_base="1.3")
    with _as_argv(hydra_arguments):
        if verb == "run":
            return run_jobs(compose_and_call, arguments)
        together: list[dict[str, Any]] = []
        statuses: list[int] = []
        # A status is kept, since Hydra would add a line of its own to an error.
        compose_and_call(lambda config: statuses.append(_status_of(partial(_call_verb, verb, together, config))))()
    if together and not any(statuses):
        return _status_of(partial(import_module(f"vlmx.cli.verbs.{verb}").main_for_all, together))
    return max(statuses, default=0)


def _call_verb(verb: str, together: list[dict[str, Any]], config: DictConfig) -> int | None:
    """Within Hydra's job, which `fetch` reads. A verb that takes a whole sweep at once has its configs gathered."""
    from vlmx.cli.config import resolved
    from vlmx.cli.typed import call_checked

    module = import_module(f"vlmx.cli.verbs.{verb}")
    if hasattr(module, "main_for_all"):
        together.append(resolved(config))
        return None
    return call_checked(module.main, resolved(config))


def _status_of(verb: Callable[[], int | None]) -> int:
    try:
        return verb() or 0
    except VlmxError as error:
        print_error(error)
        return 2 if isinstance(error, UsageError) else 1
    except BrokenPipeError:
        return _end_quietly()
    except OSError as error:
        print_error(f"{error}. Check the path, its permissions and the free space.")
        return 2


def _end_quietly() -> int:
    """As after `| head`."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return _SIGNALLED + signal.SIGPIPE


@contextmanager
def _as_argv(arguments: Sequence[str]) -> Iterator[None]:
    original, sys.argv = sys.argv, [sys.argv[0], *arguments]
    try:
        yield
    finally:
        sys.argv = original


def _raise_terminated(*_: object) -> NoReturn:
    raise Terminated
