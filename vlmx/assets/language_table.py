"""Language Table's robot episodes, which are published only as a TensorFlow dataset."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from vlmx.assets.encode import write_video
from vlmx.assets.errors import FetchError
from vlmx.assets.sources import Fetch, Source, Transfer
from vlmx.assets.transfer import Remote

logger = logging.getLogger(__name__)

_EPISODE_COUNT = 442_226
_FPS = 5
_INTERLEAVE = 16


@dataclass(frozen=True, kw_only=True)
class LanguageTable(Source):
    """`video_N.mp4` is episode N in TFDS's default order, which interleaves the shards."""

    url: str

    def fetch(self, job: Fetch) -> None:
        wanted = self._wanted(job)
        if not wanted:
            return
        try:
            import tensorflow as tf
            import tensorflow_datasets as tfds
        except ImportError as error:
            raise FetchError(
                f"Language Table's videos need TensorFlow Datasets ({error}). "
                "Install it with: pip install 'vlmx[language-table]'"
            ) from error
        remote = Remote(url=job.urls.get(self.name, self.url), path=self.name)
        try:
            episodes = _episodes(tfds, remote.url).take(max(wanted) + 1)
            with job.videos.staging() as staging:
                for index, episode in enumerate(tqdm(episodes, total=max(wanted) + 1, unit="episode", disable=None)):
                    if index in wanted:
                        pictures = (step["observation"]["rgb"] for step in episode["steps"].as_numpy_iterator())
                        write_video(pictures, staging / "episode.mp4", _FPS, "mpeg4")
                        job.videos.add(wanted[index], staging / "episode.mp4", wanted[index], remote, "TFDS")
        except (tf.errors.OpError, FileNotFoundError) as error:
            raise FetchError(f"Cannot read {remote.url}: {error}. Run the same command again to go on.") from error

    def plan(self, job: Fetch) -> Iterator[Transfer]:
        if wanted := self._wanted(job):
            action = f"{len(wanted):,} video(s), streaming the first {max(wanted) + 1:,} episodes"
            yield Transfer(job.urls.get(self.name, self.url), action, None)

    def _wanted(self, job: Fetch) -> dict[int, str]:
        found = (re.search(r"/video_(\d+)\.mp4$", video_id) for video_id in self.video_ids & job.videos.missing)
        return {int(match[1]): match.string for match in found if match}


def _episodes(tfds: Any, url: str) -> Any:
    builder = tfds.builder_from_directory(url)
    count = builder.info.splits["train"].num_examples
    if count != _EPISODE_COUNT:
        logger.warning("%s has %d episodes, not %d, so MVP's numbers may name others.", url, count, _EPISODE_COUNT)
    # Stated in full, so that a change of TFDS's defaults cannot change which episode a number names.
    order = tfds.ReadConfig(interleave_cycle_length=_INTERLEAVE, interleave_block_length=_INTERLEAVE)
    return builder.as_dataset(split="train", shuffle_files=False, read_config=order)
