"""Fitting a preset's values, which Hydra has merged into the config, to the rest of the command."""

from collections.abc import Iterator, Mapping
from typing import Any

from vlmx.cli.typed import checked, target_of
from vlmx.core.declared import parameters
from vlmx.core.presets import Preset
from vlmx.core.protocols import BenchmarkInfo
from vlmx.core.settings import DECODING, PIXEL_BOUNDS, Settings


def preset_of(config: Mapping[str, Any]) -> Preset | None:
    preset: Preset | None = checked("preset", config.get("preset"), Preset | None)
    return preset


def with_fitted_parts(config: Mapping[str, Any]) -> dict[str, Any]:
    """Without those of the preset's keys that the benchmark or the model does not take."""
    fitted = dict(config)
    if (preset := preset_of(config)) is None:
        return fitted
    for group in {"benchmark", "model"} & preset.sets.keys():
        if isinstance(config.get(group), Mapping) and "_target_" in config[group]:
            node = fitted[group] = dict(config[group])
            target = target_of(group, node)
            for key, value in preset.sets[group].items():
                is_foreign = key == "protocol" and value not in getattr(target, "protocols", [value])
                if node.get(key, ...) == value and (key not in parameters(target) or is_foreign):
                    del node[key]
    return fitted


def fitted_settings(preset: Preset, benchmark: BenchmarkInfo, settings: Mapping[str, Any]) -> dict[str, Any]:
    """With the preset's values for this benchmark. One that an override contradicts goes back to its default."""
    unchanged = {key for key, value in settings.items() if value == preset.sets.get(key, getattr(Settings, key))}
    values = {**settings, **{key: value for key, value in preset.sets_on(benchmark).items() if key in unchanged}}
    displaced = set(_displaced(values, overridden=settings.keys() - unchanged))
    left_open = {key for key in unchanged if values[key] is None}
    return values | {key: getattr(Settings, key) for key in (displaced | left_open) & unchanged & preset.sets.keys()}


def _displaced(values: Mapping[str, Any], overridden: set[str]) -> Iterator[str]:
    given = {key for key in overridden if values[key] is not None}
    if "fps" in given:
        yield "frame_count"
    elif overridden & {"frame_count", "fps"}:
        yield from ("fps", "min_frames", "max_frames")
    if "fit" in overridden or ("frame_size" in given and values["fit"] == "native"):
        yield from ("fit", *PIXEL_BOUNDS)
    if "temperature" in overridden - given:
        yield from ("top_p", "top_k")
    if "answer_mode" in overridden:
        yield from DECODING
    for pair in (("min_frames", "max_frames"), ("min_pixels", "max_pixels"), ("min_pixels", "total_pixels")):
        low, high = (values[key] for key in pair)
        if isinstance(low, int | float) and isinstance(high, int | float) and low > high:
            yield from pair
