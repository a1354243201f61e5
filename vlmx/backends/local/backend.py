"""The local backend: settles a run's settings, and hands the pipeline its encoder and generator."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Literal, get_args

from vlmx.backends.checkpoint import Checkpoint, find_checkpoint
from vlmx.backends.clips import ClipReader
from vlmx.backends.device import (
    BatchSize,
    Dtype,
    check_batch_size,
    check_device_name,
    choose_device,
    choose_dtype,
    device_kind,
    device_name,
)
from vlmx.backends.local.device_check import compare_with_cpu
from vlmx.backends.local.encoder import LocalEncoder
from vlmx.backends.local.families.known import Family, family_of, frame_size_for, native_rule
from vlmx.backends.local.generator import LocalGenerator
from vlmx.backends.local.model import InputFormat, Placement
from vlmx.backends.local.stock import StockGenerator
from vlmx.backends.pipeline import PipelineBackend
from vlmx.backends.stages.model import Batching, Setup
from vlmx.core.checks import require_choice
from vlmx.core.declared import Operational, Vouched
from vlmx.core.errors import UsageError
from vlmx.core.protocols import BackendInfo, BenchmarkInfo, Planner
from vlmx.core.settings import Settings
from vlmx.reuse.planner import BlockPlanner
from vlmx.store.disk import Store
from vlmx.video.native import NativeRule
from vlmx.video.sampler import Sampler

Input = Literal["images", "video"]
_RESIZES = {"letterbox": "bicubic letterbox on black", "crop": "bicubic centre crop", "native": "bicubic, whole blocks"}
_ROOM_TO_THINK = 256
_AUTOMATIC_BATCH_SIZE = 128
_CLIPS_FOR_A_GPU = 16
_VISUAL_TOKENS_A_BATCH = 2**15


class LocalModel(PipelineBackend):
    """A Qwen or SmolVLM2 model in this process. Weights load only if the store lacks an answer."""

    def __init__(
        self,
        name: Vouched[str],
        *,
        revision: str | None = None,
        device: Operational[str] = "auto",
        dtype: Dtype = "auto",
        input: Input = "images",
        thinking: bool = False,
        batch_size: Operational[BatchSize] = "auto",
    ) -> None:
        check_device_name(device)
        check_batch_size(batch_size)
        require_choice("model.dtype", dtype, get_args(Dtype))
        require_choice("model.input", input, get_args(Input))
        self._name, self._revision, self._device, self._dtype = name, revision, device, dtype
        self._input, self._thinking, self._batch_size = input, thinking, batch_size
        self._placement: Placement | None = None

    def open(self, settings: Settings, benchmark: BenchmarkInfo, planner: Planner | None) -> BackendInfo:
        mode = settings.cache_mode or "default"
        settings = replace(settings, cache_mode=mode)
        self._refuse_conflicts(settings)
        store = Store.for_run(settings)
        checkpoint = find_checkpoint(self._name, self._revision, store)
        family = family_of(checkpoint)
        if self._thinking and not _can_think(checkpoint):
            raise UsageError(f"model.thinking=true, but {self._name} has no thinking mode. Leave it off.")
        frame_size = frame_size_for(family, settings.frame_size)
        format = InputFormat(
            block_px=family.block_px,
            frames_per_step=family.video_frames_per_step if self._input == "video" else 1,
            as_video=self._input == "video",
            tell_times=benchmark.task == "grounding",
            thinking=self._thinking,
        )
        device = choose_device(self._device)
        dtype = choose_dtype(self._dtype, device)
        if mode == "sparse":
            store = Store(None)  # its times are the result, so nothing may be replayed
        asked = self._batch_size if isinstance(self._batch_size, int) else None
        one_at_a_time, batch_size = asked == 1 and dtype != "float32", asked or _AUTOMATIC_BATCH_SIZE
        self._placement = placement = Placement(
            checkpoint=checkpoint, device=device, dtype=dtype, format=format, one_at_a_time=one_at_a_time
        )
        # One clip keeps a CPU or a Mac busy, and more would only delay their rows.
        clips = asked or (_CLIPS_FOR_A_GPU if device_kind(device) == "cuda" else 1)
        pixels = _VISUAL_TOKENS_A_BATCH * format.block_px**2 * format.frames_per_step
        own_rule = NativeRule(block_px=family.block_px)
        if settings.fit == "native":
            own_rule = native_rule(family, checkpoint, as_video=format.as_video)
        sampler = Sampler.for_run(settings, benchmark.sampling, frame_size, own_rule)
        self.close()
        self._pipeline_setup = Setup(
            settings=settings,
            store=store,
            reader=ClipReader(store, settings.decode_timeout_s),
            sampler=sampler,
            encoder=LocalEncoder(placement),
            generator=LocalGenerator(placement, batch_size),
            reference=StockGenerator(placement),
            planner=planner or BlockPlanner(),
            batching=Batching(clips=clips, questions=batch_size, pixels=pixels),
            device=device,
            context_tokens=family.context_tokens,
        )
        sizing = asdict(sampler.native) if sampler.native else {"frame_size": frame_size}
        identity = {
            "model_type": family.model_type,
            "model_revision": checkpoint.revision,
            "device": device_kind(device),
            "dtype": dtype,
            "preprocessing": {"resize": _RESIZES[settings.fit], **sizing, **asdict(format)},
        }
        return BackendInfo(
            cache_mode=mode,
            identity=identity,
            environment={"model": checkpoint.source, "device_name": device_name(device), "batch_size": batch_size},
            notes=(*self._notes(settings, planner), *_size_notes(family, sampler, settings)),
            applies_control=True,
        )

    def check_device(self) -> str | None:
        return None if self._placement is None else compare_with_cpu(self._placement)

    def _refuse_conflicts(self, settings: Settings) -> None:
        mode, control = settings.cache_mode, settings.control
        if control == "random_reuse" and mode in ("dense", "identity"):
            raise UsageError(
                f"control=random_reuse needs a plan, and cache_mode={mode} has none. Use cache_mode=default."
            )
        if control == "blind" and mode == "sparse":
            raise UsageError("control=blind shows no frame for cache_mode=sparse to time. Use cache_mode=dense.")
        if mode == "identity" and not settings.dense_reference:
            raise UsageError("cache_mode=identity is a comparison of two arms. Leave out dense_reference=false.")
        if self._thinking and settings.answer_mode == "option_logprobs":
            raise UsageError(
                "answer_mode=option_logprobs leaves no room for model.thinking=true. Turn one of them off."
            )

    def _notes(self, settings: Settings, planner: Planner | None) -> tuple[str, ...]:
        notes = []
        if planner is not None and settings.cache_mode in ("dense", "identity"):
            notes.append(f"cache_mode={settings.cache_mode} bypasses the planner and its settings.")
        if self._thinking and settings.max_tokens < _ROOM_TO_THINK:
            notes.append(f"Thoughts count towards max_tokens={settings.max_tokens}, so most replies will be cut short.")
        return tuple(notes)


def _size_notes(family: Family, sampler: Sampler, settings: Settings) -> Iterator[str]:
    if (trained := family.trained_frame_size) is None or settings.control == "blind":
        return
    size = sampler.size
    if sampler.native is not None:
        yield "This model's own rule for fit=native stretches each frame to a square."
        size = replace(sampler.native, total_pixels=None).size(trained, trained, 1)[0]
        if settings.total_pixels is not None:
            yield f"Past {settings.total_pixels // size**2} frames, total_pixels takes the tower off its {trained} px."
    if size != family.default_frame_size:
        yield f"The tower was trained at {trained} px and runs at {size}, which can cost much of its accuracy."


def _can_think(checkpoint: Checkpoint) -> bool:
    files = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")
    template = next(filter(None, map(checkpoint.read, files)), "")
    return "enable_thinking" in template or "<think>" in template
