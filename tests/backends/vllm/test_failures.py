import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.support.scripted_server import CORRUPT, KEY, NO_FILE, OUTSIDE, OVERFLOW, Refusal
from tests.support.served import CHOICE, answers, queries, served
from vlmx.backends.vllm.connection import Connection
from vlmx.core.errors import ItemError, UsageError, VideoError
from vlmx.core.settings import Settings


def refuse_first(server, count, *refusal, **headers):
    def on_question(body):
        if len(server.questions) <= count:
            raise Refusal(*refusal, **headers)

    server.on_question = on_question


@pytest.mark.parametrize("status", [None, 408, 429, 500, 503])
def test_transient_failures_are_retried(server, clip, status):
    refuse_first(server, 2, status, "Busy")
    assert answers(served(server.url, retries=2), clip, control="blind")[0].prediction.text == "B"
    server.questions.clear()
    assert "tried 2 times" in answers(served(server.url, retries=1), clip, control="blind")[0].error


@pytest.mark.parametrize(("headers", "least_s"), [({}, [1, 2, 4]), ({"Retry-After": "30"}, [30, 30, 30])])
def test_waits_double_or_follow_the_server(server, monkeypatch, headers, least_s):
    monkeypatch.setattr("vlmx.backends.vllm.connection.FIRST_BACKOFF_S", 1)
    refuse_first(server, 3, 429, "Busy", **headers)
    waits_s, message = [], {"role": "user", "content": [{"type": "text", "text": "Well?"}]}
    with closing(Connection(server.url, "VLLM_API_KEY", concurrency=1, timeout_s=20, retries=3)) as connection:
        monkeypatch.setattr(connection._closed, "wait", waits_s.append)
        connection.call(f"{server.url}/chat/completions", {"messages": [message]})
    assert all(least <= wait <= 1.5 * least for wait, least in zip(waits_s, least_s, strict=True))


@pytest.mark.parametrize(
    ("status", "said", "kind", "remedy"),
    [
        (500, NO_FILE, VideoError, "at the same path"),
        (400, CORRUPT, VideoError, "model.transport=frames"),
        (400, OUTSIDE, UsageError, "--allowed-local-media-path FOLDER"),
    ],
)
def test_a_permanent_failure_of_the_video_costs_one_request(server, clip, status, said, kind, remedy):
    refuse_first(server, 99, status, said)
    with pytest.raises(kind, match=remedy):
        answers(served(server.url, transport="url"), clip, queries(12))
    assert len(server.questions) == 1


def test_a_folder_that_only_some_videos_are_outside_of_does_not_end_the_run(server, clip):
    with closing(served(server.url, transport="url")) as backend:
        backend.open(Settings(feature_replay=False), CHOICE, None)
        list(backend.answer(clip, queries()))
        refuse_first(server, 99, 400, OUTSIDE)
        with pytest.raises(ItemError, match="--allowed-local-media-path"):
            list(backend.answer(clip, queries()))


def test_one_failed_question_leaves_the_others(server, clip):
    refuse_first(server, 1, 400, OVERFLOW + " [0.5]" * 9999)
    first, *others = answers(served(server.url), clip, queries(4))
    assert "--max-model-len" in first.error and len(first.error) < 500
    assert [outcome.error for outcome in others] == [None] * 3 and server.decodes == 1


def test_a_slow_request_times_out(server):
    released, message = threading.Event(), {"role": "user", "content": [{"type": "text", "text": "Well?"}]}
    server.on_question = lambda body: released.wait(20)
    connection = Connection(server.url, "VLLM_API_KEY", concurrency=1, timeout_s=0.1, retries=0)
    with closing(connection), pytest.raises(ItemError, match=r"model\.timeout_s=0\.1"):
        connection.call(f"{server.url}/chat/completions", {"messages": [message]})
    released.set()


def test_concurrency_bounds_requests_over_all_clips(server, clip):
    together, in_flight, peaks = threading.Barrier(3), [], []

    def on_question(body):
        in_flight.append(body)
        peaks.append(len(in_flight))
        together.wait(20)  # breaks unless three do come at once
        threading.Event().wait(0.05)  # for a fourth to arrive, if it may
        in_flight.pop()

    server.on_question = on_question
    with closing(served(server.url, concurrency=3, retries=0)) as backend, ThreadPoolExecutor(9) as pool:
        backend.open(Settings(feature_replay=False, control="blind"), CHOICE, None)
        errors = list(pool.map(lambda _: next(backend.answer(clip, queries())).error, range(9)))
    assert errors == [None] * 9 and max(peaks) == 3


def test_ctrl_c_does_not_wait_for_requests_in_flight(server, clip):
    released, finished = threading.Event(), []
    both_waiting = threading.Barrier(2, lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))

    def on_question(body):
        if len(server.questions) > 1:
            both_waiting.wait(20)
            finished.append(released.wait(20))

    server.on_question = on_question
    threads_before = set(threading.enumerate())
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            answers(served(server.url, concurrency=2), clip, queries(12))
        assert finished == [] and len(server.questions) == 3
        for thread in set(threading.enumerate()) - threads_before:  # or they would hold up the exit
            if thread.name.startswith("vlmx"):
                thread.join(10)
                assert not thread.is_alive()
    finally:
        signal.signal(signal.SIGINT, handler)
        released.set()


@pytest.mark.parametrize(
    "config",
    [{"url": f"http://me:{KEY[:11]}@127.0.0.1/v1"}, {"url": f"http://127.0.0.1/v1?key={KEY}"}, {"api_key_env": KEY}],
)
def test_a_key_in_the_config_is_refused_without_repeating_it(server, config):
    with pytest.raises(UsageError) as refusal:
        served(**{"url": server.url, **config})
    assert KEY[:11] not in str(refusal.value)


def test_only_the_named_key_is_sent(server, clip, monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with pytest.raises(UsageError, match="Set VLLM_API_KEY"):
        answers(served(server.url), clip)
    assert KEY not in server.authorization
    assert answers(served(server.url, api_key_env="OPENAI_API_KEY"), clip)[0].error is None
    monkeypatch.setenv("VLLM_API_KEY", "two\nlines")
    with pytest.raises(UsageError, match="no HTTP header can carry"):
        answers(served(server.url), clip)


def test_a_short_key_does_not_change_a_reply(server, clip, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "B")
    server.key = None
    assert answers(served(server.url), clip)[0].prediction.text == "B"
