import threading
from dataclasses import replace

import pytest

from tests.support.served import GROUNDING, answers, queries, served
from tests.support.videos import make_folder, make_video
from vlmx.core.errors import UsageError, VideoError
from vlmx.core.protocols import BenchmarkInfo
from vlmx.core.records import Clip

TRANSPORTS = ["frames", "url", "images"]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_twelve_questions_send_the_asked_frames_once(server, clip, transport):
    outcomes = answers(served(server.url, transport=transport), clip, queries(12), frame_count=4)
    assert server.shown == [[0, 33, 66, 99]] * 12
    assert server.decodes == (transport != "images")
    assert [outcome.counts["media_sends"] for outcome in outcomes] == [1] + [0] * 11
    assert [outcome.prediction.timing_s.decode > 0 for outcome in outcomes] == [True] + [False] * 11
    for outcome in outcomes:
        assert outcome.frame_times_s == pytest.approx([0, 3.3, 6.6, 9.9])
        assert outcome.details == {"frames_verified": transport != "images"}


@pytest.mark.parametrize("transport", ["frames", "url"])
@pytest.mark.parametrize("count", [3, 41, 100])
def test_odd_and_large_counts_arrive_whole(server, clip, transport, count):
    answers(served(server.url, transport=transport), clip, frame_count=count)
    assert len(set(server.shown[0])) == count


def test_windows_keep_the_videos_own_time(server, clip):
    focused = replace(clip, focus_s=((2.0, 2.2), (8.0, 8.2)))
    answers(served(server.url), focused, benchmark=GROUNDING, frame_count=6)
    assert server.shown == [[20, 21, 22, 80, 81, 82]]
    assert server.prompts[0].endswith("<5.1 seconds><|vision_start|><8.1 seconds><|vision_start|>Question 0?")


def test_images_are_labelled_for_grounding_only(server, clip):
    answers(served(server.url, transport="images"), clip, benchmark=GROUNDING, frame_count=2)
    answers(served(server.url, transport="images"), clip, frame_count=2)
    assert server.prompts == [
        "Frame at 0.0 seconds: <|vision_start|>Frame at 9.9 seconds: <|vision_start|>Question 0?",
        "<|vision_start|><|vision_start|>Question 0?",
    ]


def test_the_benchmarks_sampling_rule_is_used(server, clip):
    answers(served(server.url), clip, benchmark=BenchmarkInfo(name="mv", sampling="segment_centres"), frame_count=2)
    assert server.shown == [[24, 74]]


@pytest.mark.parametrize("transport", ["frames", "images"])
def test_controls_change_the_pictures_but_not_the_times_told(server, clip, transport):
    def run(control):
        (outcome,) = answers(served(server.url, transport=transport), clip, None, GROUNDING, control=control)
        return [round(time_s * 10) for time_s in outcome.frame_times_s], server.shown[-1], server.prompts[-1]

    _, in_order, prompt = run("none")
    assert run("reversed") == (in_order[::-1], in_order[::-1], prompt)
    recorded, shown, shuffled_prompt = run("shuffled")
    assert recorded == shown != in_order and sorted(shown) == in_order and shuffled_prompt == prompt
    recorded, shown, _ = run("single_frame")
    assert len(recorded) == 1 and set(shown) == set(recorded)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_blind_sends_no_picture(server, clip, transport):
    (outcome,) = answers(served(server.url, transport=transport), clip, control="blind")
    assert server.prompts == ["Question 0?"] and outcome.frame_times_s == ()


def test_url_never_sends_a_whole_video_for_a_part(server, clip, tmp_path):
    backend = served(server.url, transport="url")
    with pytest.raises(VideoError, match="would send all of it"):
        answers(backend, replace(clip, start_s=2.0))
    with pytest.raises(UsageError, match="not chosen windows"):
        answers(backend, replace(clip, focus_s=((1.0, 2.0),)))
    with pytest.raises(VideoError, match="folder of pictures"):
        answers(backend, Clip(make_folder(tmp_path / "pictures"), folder_fps=3))
    assert server.questions == []
    assert answers(backend, replace(clip, start_s=0.0, end_s=10.0))[0].error is None


def test_a_server_that_uses_other_frames_gives_no_answer(server, clip):
    server.on_question = lambda body: setattr(server, "obeys_kwargs", False)
    with pytest.raises(VideoError, match="10 pairs of frames, where 8"):
        answers(served(server.url, transport="url"), clip, queries(3))
    server.obeys_kwargs = True
    with pytest.raises(VideoError, match=r"up to 2\.7 s from"):
        answers(served(server.url), clip, queries(3))
    assert len(server.questions) == 2


def test_url_flags_a_file_whose_rate_misleads_the_server(server, tmp_path):
    uneven = Clip(make_video(tmp_path / "uneven.mp4", times_s=[0, 0.1, 0.2, 0.3, 5, 5.2, 9, 9.4]))
    for outcome in answers(served(server.url, transport="url"), uneven, queries(2)):
        assert "variable rate" in outcome.warnings[0] and not outcome.details["frames_verified"]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_ids_follow_the_content_not_the_name(server, tmp_path, transport):
    for count in (10, 20):
        clip = Clip(make_video(tmp_path / "same.mp4", count))
        answers(served(server.url, transport=transport), clip, frame_count=2)
    assert server.shown == [[0, 9], [0, 19]]


def test_after_an_eviction_one_question_sends_the_video_again(server, clip):
    together = threading.Barrier(4, action=server.cache.clear)

    def evict_once_all_four_have_asked(body):
        if 1 < len(server.questions) <= 5:
            together.wait(20)

    server.on_question = evict_once_all_four_have_asked
    outcomes = answers(served(server.url, transport="url"), clip, queries(5))
    assert [outcome.error for outcome in outcomes] == [None] * 5
    assert server.decodes == sum(outcome.counts["media_sends"] for outcome in outcomes) == 2


@pytest.mark.parametrize("from_the_start", [True, False])
def test_a_video_that_the_server_cannot_keep_goes_with_each_question(server, clip, from_the_start):
    server.keeps_media = not from_the_start
    server.on_question = lambda body: setattr(server, "keeps_media", False)
    outcomes = answers(served(server.url), clip, queries(4))
    assert [outcome.counts["media_sends"] for outcome in outcomes] == [1] * 4
