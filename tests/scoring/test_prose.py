"""Replies that reason, or that answer in a sentence."""

import json
from pathlib import Path

import pytest

from vlmx.scoring.choice import parse_choice
from vlmx.scoring.interval import parse_interval

KINDS = [json.loads(line) for line in Path(__file__).with_name("kinds.jsonl").read_text().splitlines()]
WAYS = ("left", "right", "not moving", "toward the camera")
COUNTS = ("0", "2", "8", "4")
SPEEDS = ("normal speed", "slow motion", "time-lapse")


@pytest.mark.parametrize("case", KINDS, ids=lambda case: case["kind"])
def test_each_kind_of_real_reply(case):
    assert parse_choice(case["reply"], case["options"]) == case["expected_index"]


@pytest.mark.parametrize(
    ("options", "reply"),
    [
        (WAYS, "The car moves left. It turns around and goes right."),
        (WAYS, "The car moves left. It does not stop, moving right afterwards."),
        (WAYS, "The car faces left. Therefore, it is moving forward."),
        (WAYS, "Therefore, the man on the left walks forward."),
        (WAYS, "Therefore it moves left and then away from the camera."),
        (WAYS, "It heads away. Therefore, that is the right answer."),
        (WAYS, "The car is not moving forward."),
        (WAYS, "The car moves to the opposite of left."),
        (WAYS, "The question is about moving left. I see a dog."),
        (WAYS, "The answer is left. It turns. Therefore, it moves right."),
        (WAYS, "The answer is A. Therefore, the final answer is: None of the above."),
        (WAYS, "The final answer is: B\nOR\nIf it is mirrored, the final answer is: A"),
        (WAYS, "Let's analyze each option:\nA: left - This would mean that it goes"),
        (WAYS, "<|channel>thought\nThe answer is A."),
        (COUNTS, "Therefore, the 2 dancers spin."),
        (COUNTS, "The video has 8 frames. The dancer spins."),
        (COUNTS, "It spins 4 times. Therefore the total is 5."),
        (COUNTS, "He is twice as fast."),
        (SPEEDS, "It is at normal speed. This is evident from the gait. However, the clouds suggest a time-lapse."),
    ],
)
def test_prose_that_settles_on_no_option_is_a_failure(options, reply):
    assert parse_choice(reply, options) is None


@pytest.mark.parametrize(
    "reply",
    [
        "The answer is B. If it went left, the answer would be A.",
        "Answer: B, if I had to guess.",
        "The answer is B. The road is empty, which would mean that it is not moving (C).",
        "It goes right. This is evident from the fence. Nothing shows it nearing, nor going toward the camera.",
        "It starts on the left. Therefore, the correct answer is that it is heading right.",
        "B<|im_end|>\nAnd now?<think>Hmm.</think>C",
    ],
)
def test_reasons_and_afterthoughts_leave_the_answer(reply):
    assert parse_choice(reply, WAYS) == 1


@pytest.mark.parametrize("reply", ["A car is seen. So it is heading right.", "A hand holds it. It is, likely a"])
def test_reasoning_that_ran_out_of_tokens_has_no_conclusion(reply):
    assert parse_choice(reply, WAYS, truncated=True) is None


@pytest.mark.parametrize("reply", ["<|channel>thought\n1 - 2 s<channel|>10 - 20", "10 - 20<|endoftext|>Human: 1 - 2"])
def test_intervals_skip_thoughts_and_other_turns(reply):
    assert parse_interval(reply) == (10, 20)
