import pytest

from vlmx.core.errors import UsageError
from vlmx.scoring.official import official_score

OPTIONS = ("red", "green", "yellow", "purple")
DROPPED = "dropped"


def letters_credited(rule, text, options=OPTIONS):
    scores = [official_score(rule, text, options, index, None) for index in range(len(options))]
    return DROPPED if None in scores else "".join("ABCD"[index] for index, score in enumerate(scores) if score)


@pytest.mark.parametrize(
    ("text", "vlmaxxing", "videomme", "tomato", "mvbench"),
    [
        ("C", "C", "C", "C", "C"),
        ("Answer: C", "A", "C", "A", "C"),
        ("Answer C", "A", "A", "A", "C"),
        ("I watched it. The answer is C.", "", "C", "C", "C"),
        ("I watched it. It is yellow.", "C", DROPPED, "C", ""),
        ("It is C, yes C! Not D", "C", "C", "C", "C"),
        ("Best answer: C", "B", "B", "B", "C"),
        ("Based on the video, C.", "B", "B", "B", "C"),
        ("It is a cat, so C", "", "C", "C", "A"),
        ("", "", DROPPED, "A", DROPPED),
        ("c", "C", DROPPED, "A", "C"),
        ("yellow", "C", DROPPED, "A", ""),
        ("yellow or green", "", DROPPED, "A", ""),
        ("it is green then it is yellow", "", DROPPED, "C", ""),
        ("The best answer is (D), not (B)", "", "D", "B", "D"),
        ("C.yellow", "C", "C", "C", "C"),
        ("(C)yellow (too) so", "C", "C", "C", ""),
    ],
)
def test_choice_rules_keep_their_faults(text, vlmaxxing, videomme, tomato, mvbench):
    rules = ("vlmaxxing", "videomme", "tomato_lmms_eval", "mvbench_lmms_eval")
    assert [letters_credited(rule, text) for rule in rules] == [vlmaxxing, videomme, tomato, mvbench]


@pytest.mark.parametrize(
    ("text", "credited"),
    [("C) yellow", "C"), ("c", "C"), ("C.\nIt is", "C"), ("C)yellow", "C"), ("", "ABCD"), ("yellow", ""), ("C: x", "")],
)
def test_mvbench_reads_the_word_after_the_prefill(text, credited):
    assert letters_credited("mvbench", text) == credited


@pytest.mark.parametrize(
    ("text", "credited"),
    [("Answer: B", "B"), ("Answer: B. It is a ball.", "A"), ("I have no idea", "A"), ("Answer: A/B", "B"), ("no", "")],
)
def test_mvp_takes_the_second_word_that_ends_in_a_or_b(text, credited):
    assert letters_credited("mvp", text, OPTIONS[:2]) == credited


@pytest.mark.parametrize(
    ("text", "truth", "script", "lmms_eval"),
    [
        ("The event happens in the 10 - 20 seconds.", (15, 20), 0.5, 0.5),
        ("20.5~10", (10, 20.5), 1, 1),
        ("30:05 - 30:22", (5, 30), 1, 1),
        ("1,805 - 1,822", (1, 805), 1, 1),
        ("10s - 20s", (10, 20), 0, 0),
        ("[10, 20]", (10, 20), 0, 0),
        ("10 to 20", (10, 20), 0, 1),
        ("10—20", (10, 20), 0, 1),
        ("10 - 20 or 30 - 40", (10, 20), 1, 0),
        ("30 - 40\nIt happens in 10 - 20\n50 - 60", (10, 20), 1, 0),
        ("It happens here:\n10 - 20", (10, 20), 1, 1),
        ("", (10, 20), 0, 0),
    ],
)
def test_grounding_rules_keep_their_faults(text, truth, script, lmms_eval):
    assert official_score("extremewhen", text, (), None, truth) == script
    assert official_score("extremewhen_lmms_eval", text, (), None, truth) == lmms_eval


@pytest.mark.parametrize(
    ("rule", "answer_index", "interval_s", "message"),
    [
        ("tomato", 0, None, "Choose one of: videomme"),
        ("mvp", None, (0, 1), "multiple-choice"),
        ("extremewhen", 0, None, "grounding"),
    ],
)
def test_a_rule_that_cannot_apply_is_refused(rule, answer_index, interval_s, message):
    with pytest.raises(UsageError, match=message):
        official_score(rule, "A", OPTIONS, answer_index, interval_s)
