import json
from pathlib import Path

import vlmx
from tests.support.small_runs import ANYWHERE, rows_of
from tests.support.videos import make_video


class SaysLate(vlmx.Backend):
    def open(self, settings, benchmark, planner):
        return vlmx.BackendInfo()

    def answer(self, clip, queries):
        return (vlmx.Outcome(item_id=query.item_id, prediction=vlmx.Prediction("50 - 60")) for query in queries)


def test_a_true_interval_beyond_the_video_is_flagged_and_its_reply_kept(call):
    make_video(Path("v.mp4"), count=10)
    Path("q.jsonl").write_text(json.dumps({"video": "v.mp4", "question": "When?", "start_s": 0, "end_s": 1}))
    vlmx.evaluate(vlmx.Custom("q.jsonl"), SaysLate(), output_dir="run", options=ANYWHERE)
    (row,) = rows_of("run")
    # As vlmx 0.1 wrote it, which did not check.
    Path("run/results.jsonl").write_text(json.dumps(row | {"answer_interval_s": [50, 60], "duration_s": 2}) + "\n")
    assert "1 more flagged" in call("rescore", "runs=run").out
    assert "0 of 1 rows changed" in call("rescore", "runs=run").out
    (row,) = rows_of("run")
    assert row["prediction"]["text"] == "50 - 60" and ["beyond the video" in text for text in row["warnings"]] == [True]
