"""The vLLM backend: settles a run's settings against the server, and hands the pipeline its generator."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, get_args

from vlmx.backends.clips import ClipReader
from vlmx.backends.frames import refuse_reuse
from vlmx.backends.pipeline import PipelineBackend
from vlmx.backends.stages.controls import Shown
from vlmx.backends.stages.model import Batching, Setup
from vlmx.backends.vllm.connection import DEFAULT_KEY_VARIABLE, Connection, check_address
from vlmx.backends.vllm.generator import ServedGenerator
from vlmx.backends.vllm.media import JPEG_QUALITY, Media, Transport, as_frames, as_images, as_nothing, as_url
from vlmx.backends.vllm.preflight import Server, examine
from vlmx.core.checks import require_choice, require_range
from vlmx.core.declared import Operational
from vlmx.core.errors import ItemError, UsageError
from vlmx.core.protocols import BackendInfo, BenchmarkInfo, Planner
from vlmx.core.records import Clip
from vlmx.core.settings import Settings
from vlmx.store.disk import Store, content_key
from vlmx.video.sampler import Sampler

DEFAULT_FRAME_SIZE = 640
_MAX_CONCURRENCY = 512
_CLIPS_A_REQUEST = 4  # in a batch, for each request in flight: the server idles only at a batch's end
_ROOM_TO_THINK = 256


class VllmModel(PipelineBackend):
    """A model behind a server. Its answers are never stored, since nothing that a server tells identifies weights."""

    def __init__(
        self,
        name: str,
        *,
        base_url: Operational[str] = "http://127.0.0.1:8000/v1",
        transport: Transport = "frames",
        thinking: bool = False,
        concurrency: Operational[int] = 8,
        timeout_s: Operational[float] = 600.0,
        retries: Operational[int] = 3,
        api_key_env: Operational[str] = DEFAULT_KEY_VARIABLE,
    ) -> None:
        check_address(base_url, api_key_env)
        require_choice("model.transport", transport, get_args(Transport))
        require_range("model.concurrency", concurrency, 1, _MAX_CONCURRENCY)
        require_range("model.timeout_s", timeout_s, 0.1, 1e6)
        require_range("model.retries", retries, 0)
        self._name, self._base_url, self._transport, self._thinking = name, base_url, transport, thinking
        self._concurrency, self._timeout_s, self._retries = concurrency, timeout_s, retries
        self._api_key_env = api_key_env
        self._connection: Connection | None = None

    def open(self, settings: Settings, benchmark: BenchmarkInfo, planner: Planner | None) -> BackendInfo:
        self._refuse_conflicts(settings, planner)
        if self._transport == "url":
            _refuse_for_url(settings, benchmark)
        self.close()
        self._connection = Connection(
            self._base_url,
            self._api_key_env,
            concurrency=self._concurrency,
            timeout_s=self._timeout_s,
            retries=self._retries,
        )
        try:
            server = examine(self._connection, self._name, self._transport, self._thinking, settings)
        except ItemError as error:
            raise UsageError(str(error)) from None
        notes = (*server.notes, *self._notes(server, settings, benchmark))
        store, size, is_url = (
            Store.for_run(settings),
            settings.frame_size or DEFAULT_FRAME_SIZE,
            self._transport == "url",
        )
        reader = ClipReader(store, settings.decode_timeout_s)
        asking = (self._transport, server.chat.thinking, settings.max_tokens, settings.answer_mode, benchmark.task)
        key = content_key(self._base_url, self._name, asking, settings.control == "blind")
        self._pipeline_setup = Setup(
            settings=replace(settings, cache_mode="dense"),
            store=store,
            reader=reader,
            sampler=Sampler(settings.frame_count, benchmark.sampling, size, "inside"),
            generator=ServedGenerator(server, key, self._concurrency, server_samples=is_url),
            batching=Batching(clips=_CLIPS_A_REQUEST * self._concurrency),
            reads_pixels=not is_url,
            pack=partial(self._media, reader, settings, benchmark),
        )
        preprocessing: dict[str, Any] = {"transport": self._transport, "thinking": server.chat.thinking}
        if self._transport != "url":
            preprocessing |= {"resize": "bicubic, unpadded", "frame_size": size, "jpeg_quality": JPEG_QUALITY}
        return BackendInfo(
            identity={"served_model": self._name, "model_root": server.model_root, "preprocessing": preprocessing},
            environment={"server_version": server.version, "max_model_len": server.max_model_len},
            notes=notes,
            concurrent_clips=self._concurrency,
            applies_control=True,
        )

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None
        super().close()

    def _media(
        self, reader: ClipReader, settings: Settings, benchmark: BenchmarkInfo, clip: Clip, shown: Shown
    ) -> Media:
        if settings.control == "blind":
            return as_nothing(shown)
        if self._transport == "url":
            return as_url(reader, clip, shown, settings.frame_count)
        if self._transport == "frames":
            return as_frames(shown)
        return as_images(shown, tell_times=benchmark.task == "grounding")

    def _refuse_conflicts(self, settings: Settings, planner: Planner | None) -> None:
        refuse_reuse(settings, planner, "model=vllm's server keeps them to itself")
        if self._thinking and settings.answer_mode == "option_logprobs":
            raise UsageError("model.thinking=true needs answer_mode=generation. Use that, or turn thinking off.")

    def _notes(self, server: Server, settings: Settings, benchmark: BenchmarkInfo) -> Iterator[str]:
        if self._transport != "images" and settings.control != "blind" and not server.shows_timestamps:
            unseen = f"vlmx finds no timestamps in the video prompt of {self._name}"
            if self._transport == "frames" and benchmark.task == "grounding":
                raise UsageError(f"{unseen}, and grounding needs the frames' times. Use model.transport=images.")
            yield f"{unseen}, so it cannot check which frames the server used."
        if self._thinking and settings.max_tokens < _ROOM_TO_THINK:
            yield f"A thought rarely fits in max_tokens={settings.max_tokens}, and one that is cut short scores 0."


def _refuse_for_url(settings: Settings, benchmark: BenchmarkInfo) -> None:
    if settings.control == "blind":
        return
    for is_asked, setting in (
        (settings.control != "none", f"control={settings.control}"),
        (settings.frame_size is not None, f"frame_size={settings.frame_size}"),
        (settings.frame_count == 1, "frame_count=1"),
        (benchmark.sampling != "uniform", f"{benchmark.name}'s {benchmark.sampling} sampling"),
    ):
        if is_asked:
            raise UsageError(
                f"With model.transport=url the server chooses and sizes the frames, so {setting} cannot apply. "
                "Use model.transport=frames."
            )
