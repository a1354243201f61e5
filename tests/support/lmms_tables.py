"""The made-up tables behind the logs in tests/runs/lmms_eval, laid out as vlmx keeps them."""

from tests.support import miniatures

CHARADES = [
    {"video": "AB123.mp4", "caption": "a person opens a door.", "timestamp": [0.0, 2.0]},
    {"video": "AB123.mp4", "caption": "person sits down", "timestamp": [1.5, 3.5]},
    {"video": "CD456.mp4", "caption": "a person opens a door.", "timestamp": [1.0, 3.0]},
    {"video": "EF789.mp4", "caption": "someone laughs.", "timestamp": [0.5, 1.5]},
]


def write_tables(data_dir):
    tables = {
        "videomme": miniatures.videomme_tables(),
        "mvbench": miniatures.mvbench_tables(),
        "tomato": miniatures.tomato_tables(),
        "mvp": miniatures.mvp_tables(),
        "extremewhen": miniatures.extremewhen_tables(),
        "charades_sta": {"data/test-00000-of-00001.parquet": miniatures.parquet(CHARADES)},
    }
    for name, files in tables.items():
        miniatures.write_files(data_dir / name / "hf", files)
