import re
import threading
from importlib import resources

import pytest

import vlmx
from tests.support.command_line import call  # noqa: F401
from tests.support.retrievers import ColourRetriever, colour_video, evaluated, tiny_open_clip
from tests.support.scripted_server import server  # noqa: F401
from tests.support.served import served
from vlmx.backends.hybrid import Hybrid
from vlmx.cli.results import scores_table

EVENTS = [("red", 100, 110), ("blue", 400, 406), ("green", 520, 530)]
GROUNDING = [{"video": "v.mp4", "question": colour, "start_s": start, "end_s": end} for colour, start, end in EVENTS]
CHOICE = [{"video": "v.mp4", "question": "blue is where?", "options": ["up", "down"], "answer": "A"}]


class Reader(vlmx.Backend):
    """Replies from a script, and keeps the windows that it was given."""

    def __init__(self, reply=lambda clip, query: "no idea", **info):
        self._script, self._info, self.windows = reply, vlmx.BackendInfo(**info), {}

    def open(self, settings, benchmark, planner):
        assert (settings.cache_mode, planner) == ("dense", None)
        return self._info

    def answer(self, clip, queries):
        for query in queries:
            self.windows[query.question] = clip.focus_s
            yield vlmx.Outcome(item_id=query.item_id, prediction=vlmx.Prediction(self._script(clip, query)))


@pytest.fixture
def run(tmp_path):
    colour_video(tmp_path / "v.mp4", 600, EVENTS)

    def evaluate(rows, vlm, retriever=None, fallback=False, **options):
        return evaluated(
            tmp_path, rows, Hybrid(retriever or ColourRetriever(top_k=1), vlm, fallback=fallback), **options
        )

    return evaluate


def test_each_question_gets_its_own_windows_and_failures_are_split(run):
    vlm = Reader(lambda clip, query: "100 - 110 seconds")
    misleading = GROUNDING[0] | {"question": "green", "start_s": 300, "end_s": 310}
    result = run([*GROUNDING[:2], misleading], vlm, planner=vlmx.BlockPlanner(max_age=50))
    assert vlm.windows == {"red": ((45, 165),), "blue": ((343, 463),), "green": ((465, 585),)}
    assert [row["prediction"]["failure"] for row in result.rows()] == [None, "localisation", "search"]
    assert result.metrics["window_recall"] == pytest.approx(2 / 3)


@pytest.mark.parametrize(("fallback", "miou"), [(False, 0), (True, 1)])
def test_an_unparsed_reply_is_counted_with_or_without_the_fallback(run, fallback, miou):
    metrics = run(GROUNDING, Reader(), fallback=fallback).metrics
    assert (metrics["parse_failure_rate"], metrics["fallback_rate"], metrics["miou"]) == (1, miou, miou)


def test_a_score_from_the_fallback_says_so_wherever_it_is_shown(run, call, tmp_path):  # noqa: F811
    alone, helped = (run(GROUNDING, Reader(), fallback=fallback) for fallback in (False, True))
    assert "by fallback" in scores_table([helped]) and "by fallback" not in scores_table([alone])
    runs = f"runs=[{alone.path},{helped.path}]"
    assert "In the second run, the retriever's interval is scored for 3 item(s)" in call("compare", runs).out
    assert call("report", runs, "output_dir=report").status == 0
    for name in ("report.html", "table.tex"):
        assert "in place of unparsed replies: 3 in D2." in (tmp_path / "report" / name).read_text()


def test_on_a_choice_benchmark_the_question_picks_the_frames(run):
    vlm = Reader(lambda clip, query: "A")
    assert run(CHOICE, vlm, ColourRetriever(top_k=1, margin_s=2)).metrics["accuracy"] == 1
    assert vlm.windows == {"blue is where?": ((401, 405),)}


def test_the_oracle_window_needs_no_retriever(run):
    retriever, vlm = ColourRetriever(), Reader()
    retriever.find_weights = None
    assert run(GROUNDING, vlm, retriever, control="oracle_window").metrics["window_recall"] == 1
    assert [len(windows) for windows in vlm.windows.values()] == [1, 1, 1]


@pytest.mark.parametrize("concurrent_clips", [1, 2])
def test_one_questions_failure_spares_the_others(run, concurrent_clips):
    def reply(clip, query):
        if query.question == "blue":
            raise vlmx.ItemError("Too long.")
        return "1 - 2 seconds"

    rows = run(GROUNDING, Reader(reply, concurrent_clips=concurrent_clips)).rows()
    assert [row["error"] for row in rows] == [None, "Too long.", None]


def test_a_server_gets_one_videos_questions_at_once(run):
    together = threading.Barrier(3, timeout=30)
    vlm = Reader(lambda clip, query: f"{together.wait()} - 9 seconds", concurrent_clips=3)
    assert run(GROUNDING, vlm).summary["n_errors"] == 0


@pytest.mark.parametrize(
    ("rows", "arguments", "message"),
    [
        (GROUNDING, {"cache_mode": "sparse"}, "only mode is dense"),
        (GROUNDING, {"control": "blind"}, "control=blind cannot apply"),
        (GROUNDING, {"control": "oracle_window", "fallback": True}, "skips the retriever"),
        (CHOICE, {"fallback": True}, "asks for options"),
        (GROUNDING, {"vlm": ColourRetriever()}, "a model that reads frames"),
    ],
)
def test_refusals(run, rows, arguments, message):
    with pytest.raises(vlmx.UsageError, match=message):
        run(rows, **{"vlm": Reader(), **arguments})


def test_a_served_model_is_told_the_videos_own_times(run, server):  # noqa: F811
    server.message = {"content": "400 - 406 seconds"}
    assert run(GROUNDING[1:2], served(server.url), ColourRetriever(top_k=1, margin_s=3)).metrics["miou"] == 1
    assert re.findall(r"<([\d.]+) seconds>", server.prompts[0]) == ["400.5", "402.5", "404.5", "406.0"]
    with pytest.raises(vlmx.UsageError, match="sends whole videos, not windows"):
        run(GROUNDING, served(server.url, transport="url"))


def test_real_parts_from_the_command_line(call, tmp_path, tiny_model):  # noqa: F811
    finished = call(
        *("benchmark=demo_grounding", "limit=2", "logger=none", "output_dir=run", "frame_count=4", "frame_size=64"),
        *("model=hybrid", "model/retriever=clip", f"model.retriever.name={tiny_open_clip(tmp_path / 'clip')}"),
        *("model/vlm=qwen3_vl", f"model.vlm.name={tiny_model('qwen3_vl')}", "model.retriever.margin_s=5"),
        "max_tokens=2",
    )
    assert finished.status == 0, finished.err
    rows = list(vlmx.load_run("run").rows())
    assert len(rows) == 2
    for row in rows:
        assert "180-second" in row["prompt"] and len(row["frame_times_s"]) == 4
        assert all(any(low <= time_s <= high for low, high in row["windows_s"]) for time_s in row["frame_times_s"])


@pytest.mark.slow
def test_every_model_can_be_a_part(call):  # noqa: F811
    for file in (resources.files("vlmx.conf") / "model").iterdir():
        name = file.name.removesuffix(".yaml")
        if file.is_file() and name != "hybrid":
            part = "retriever" if "retriever" in file.read_text().splitlines()[0] else "vlm"
            alone = call(f"model={name}", "--cfg", "job", "--package", "model")
            inside = call("model=hybrid", f"model/{part}={name}", "--cfg", "job", "--package", f"model.{part}")
            assert inside.status == 0 and inside.out.splitlines()[1:] == alone.out.splitlines()[1:], name
