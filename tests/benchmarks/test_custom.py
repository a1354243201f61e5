import csv
import datetime
import io
import json
import unicodedata

import openpyxl
import pytest

from tests.support.miniatures import parquet
from vlmx.benchmarks.custom import Custom
from vlmx.benchmarks.tables import reading, workbook
from vlmx.core.errors import ItemError, UsageError
from vlmx.core.records import Clip, View

HEADER = ["id", "video", "question", "A", "B", "C", "answer", "group", "clip_start_s", "clip_end_s"]
ROWS = [
    ["007", "clips/café.mp4", "What’s first, then?", "Stir", "1.50", "None", "B", "Küche", 1.5, 1805.25],
    ["012", "b.mp4", 'How many "cups"\nare there?', "yes", "NA", None, "NA", "count", None, None],
]
EXPECTED = [
    ("007", "clips/café.mp4", "What’s first, then?", ("Stir", "1.50", "None"), 1, "Küche", 1.5, 1805.25),
    ("012", "b.mp4", 'How many "cups"\nare there?', ("yes", "NA"), 1, "count", None, None),
]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]


def delimited(separator=",", rows=(HEADER, *ROWS), **keys):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n", **keys).writerows(rows)
    return text.getvalue()


def xlsx(rows, edit=lambda sheet: None):
    book, buffer = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["Notes come first"])
    sheet = book.create_sheet("questions")
    for row in rows:
        sheet.append(row)
    edit(sheet)
    book.save(buffer)
    return buffer.getvalue()


@pytest.fixture
def load(tmp_path):
    def loaded(content, name="table.csv", **keys):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return Custom(tmp_path / name, **keys)

    return loaded


def summary(benchmark):
    return [
        (i.item_id, i.video_id, i.question, i.options, i.answer_index, i.group, i.clip.start_s, i.clip.end_s)
        for i in benchmark.items()
    ]


SAVED_FORMS = {
    "plain.csv": delimited,
    "tabs.tsv": lambda: delimited("\t"),
    "quoted.CSV": lambda: delimited(quoting=csv.QUOTE_ALL),
    "decimal commas.csv": lambda: "sep=;\n" + delimited(";").replace("1.5;", "1,5;").replace("1805.25", "1.805,25"),
    "clock times.csv": lambda: delimited().replace("1.5,", "1.5 s,").replace("1805.25", "0:30:05.25"),
    "windows.csv": lambda: delimited().replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac.csv": lambda: delimited().replace("\n", "\r"),
    "cp1252.csv": lambda: delimited().encode("cp1252"),
    "unicode text.txt": lambda: delimited("\t").encode("utf-16"),
    "utf-16 with no mark.csv": lambda: delimited().encode("utf-16-be"),
    "decomposed.csv": lambda: unicodedata.normalize("NFD", delimited()).replace("first, then", "first,\xa0then"),
    "title.csv": lambda: '"My video, question list\n\n' + delimited(rows=[HEADER, ROWS[0], [], [""] * 10, ROWS[1]]),
    "headings.csv": lambda: delimited(rows=[[f" {h.title()} ".replace("_S ", " (s)") for h in HEADER], *ROWS]),
    "two files joined.csv": lambda: delimited(rows=[HEADER, ROWS[0], HEADER[::-1], ROWS[1][::-1]]),
    "index column.csv": lambda: delimited(rows=[["", *HEADER], [0, *ROWS[0]], [1, *ROWS[1]]]),
    "backslashes.csv": lambda: delimited().replace("clips/", ".\\clips\\"),
    "lines.jsonl": lambda: "\n\n".join(json.dumps(record) for record in RECORDS),
    "lines.json": lambda: "\n".join(json.dumps(record, indent=1) for record in RECORDS).encode("utf-8-sig"),
    "list.json": lambda: json.dumps(RECORDS).replace("null", "NaN"),
    "wrapped.json": lambda: json.dumps({"version": 1, "data": RECORDS}),
    "table.parquet": lambda: parquet(RECORDS),
    "book.xlsx": lambda: xlsx([["A title"], [], *([None, *row] for row in (HEADER, *ROWS))]),
}


@pytest.mark.parametrize("name", SAVED_FORMS)
def test_every_saved_form_reads_alike(load, name):
    assert summary(load(SAVED_FORMS[name](), name)) == EXPECTED


@pytest.mark.parametrize(
    ("question", "encoding"),
    [
        ("Что происходит?", "cp1251"),
        ("何が起きますか", "shift_jis"),
        ("What’s in the café?", "mac_roman"),
        ("Co się stało?", "cp1250"),
    ],
)
def test_another_code_page_is_warned_of_until_it_is_named(load, caplog, question, encoding):
    content = f"video,question,A,B,answer\nv.mp4,{question},x,y,A\n".encode(encoding)
    misread = load(content).items()[0].question
    assert misread[-5:-3] in caplog.text and "benchmark.encoding=" in caplog.text
    assert load(content, encoding=encoding).items()[0].question == question


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", ["£5 or €6?", "“q” — …", "Ça a été où?", "x² ± ½ °C µm", "coding: cp1252 é"])
def test_text_that_is_unlike_prose_is_read_rightly(load, caplog, text, encoding):
    content = ("video;question;A;B;answer\n" + f"v;{text};{text};{text};A\n" * 3).encode(encoding)
    assert load(content).items()[0].question == text
    assert ("Windows-1252" in caplog.text) == (encoding == "cp1252")


@pytest.mark.parametrize("title", ["°C µm ± ½", "£5 €6 ¥7", "→ ★ ✓"])
def test_utf_8_that_opens_with_symbols_is_read_as_utf_8(load, caplog, title):
    content = f"{title}\nvideo,question,A,B,answer\nv,{title}?,x,y,A\n".encode()
    assert load(content).items()[0].question == f"{title}?" and "Windows-1252" not in caplog.text


def test_bytes_that_are_no_text_are_refused(load):
    with pytest.raises(UsageError, match=r"is not text in UTF-8.*benchmark\.encoding="):
        load(b"video,question\n\x81\x8d").items()
    with pytest.raises(UsageError, match="line 2: the text is not ascii"):
        load("video,question\né", encoding="ascii").items()


def one_row(**cells):
    return json.dumps({"video": "v.mp4", "question": "Why?"} | cells)


@pytest.mark.parametrize(
    ("cells", "options", "index"),
    [
        ({"options": ["x", "y"], "answer": "(b)"}, ("x", "y"), 1),
        ({"options": "['x', 'y']", "answer": "Y"}, ("x", "y"), 1),
        ({"options": {"B": "y", "A": "x"}, "answer_index": 1.0}, ("x", "y"), 1),
        ({"options": ["A. x", "B. y"], "answer": "B. y"}, ("x", "y"), 1),
        ({"options": ["A. Lincoln", "J. Adams"], "answer": "A"}, ("A. Lincoln", "J. Adams"), 0),
        ({"options": [2, 1, 0], "answer": 0}, ("2", "1", "0"), 2),
        ({"options": ["B", "A"], "answer": "A", "answer_index": 1}, ("B", "A"), 1),
        ({"Option A": "cat", "Option B": "dog", "answer": "B. dog"}, ("cat", "dog"), 1),
        ({"options": ["B. dog", "cat"], "answer": "B. dog"}, ("B. dog", "cat"), 0),
        ({"A": "x", "B": "y", "x": 640, "answer": "B"}, ("x", "y"), 1),
    ],
)
def test_options_and_answers(load, cells, options, index):
    (item,) = load(one_row(**cells), "table.jsonl").items()
    assert (item.options, item.answer_index) == (options, index)


CHOICE = {"options": ["x", "y"], "answer": "A"}


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"options": ["B", "A"], "answer": "A"}, "answer 'A' could mean option A or B"),
        ({"options": ["x", "x"], "answer": "x"}, "could mean option A or B"),
        ({"options": ["x", "y"], "answer": 1}, "answer '1' is neither a letter from A to B.*answer_index"),
        ({"options": ["x", "y"], "answer_index": 2}, "is not from 0 to 1"),
        ({"options": ["x", "y"], "answer_index": True}, "is not a number"),
        ({"options": ["x", "y"]}, "answer is missing"),
        (CHOICE | {"answer_index": 1}, "another option than answer"),
        (CHOICE | {"options": "['x' 'y']"}, "is not a list"),
        (CHOICE | {"options": ["x", None]}, "holds an option that is not plain text"),
        ({"A": "x", "C": "z", "answer": "C"}, "B is missing or empty"),
        (CHOICE | {"video": "https://example.invalid/v.mp4"}, "is a URL"),
        (CHOICE | {"question": "#REF!"}, "spreadsheet's error"),
        (CHOICE | {"start_s": 1, "end_s": 2}, "use clip_start_s"),
        (CHOICE | {"start": 1}, "Name it clip_start_s"),
        (CHOICE | {"pairid": 1}, "Name it pair_id"),
        (CHOICE | {"pair_id": "p"}, "no other row has the pair_id p"),
        (CHOICE | {"clip_start_s": 5, "clip_end_s": 2}, r"clip_end_s \(2\) is not after"),
        (CHOICE | {"video": "."}, "folder of pictures.*fps"),
        ({"start_s": 1}, "end_s is missing"),
        ({"start_s": -1, "end_s": 2}, "out of range"),
        ({"start_s": 0, "end_s": "1,805"}, "could be 1805 or 1.805"),
        ({"start_s": "1,5", "end_s": "1.805"}, "could be 1805 or 1.805"),
        ({"start_s": 0, "end_s": "1:75"}, "is not a time"),
        ({"start_s": 0, "end_s": "2 min"}, "is not a time"),
        ({}, "has no options"),
        ({"options": ["cat", "dog"], "answer": "A. dog"}, "has the letter A, but not that option's text"),
        (CHOICE | {"question": "x" * 200_001}, "has 200,001 characters, over the limit of 200,000"),
        (CHOICE | {"options": ["x" * 200_001]}, "an option that has 200,001 characters"),
        ({"intervals_s": [[0, 1], [3, 2]]}, "an end that is not after its start"),
        ({"intervals_s": [0, 1, 2]}, "not a list of starts and ends"),
        ({"intervals_s": []}, "not a list of starts and ends"),
    ],
)
def test_an_unclear_row_is_refused_with_its_place(load, cells, message):
    with pytest.raises(UsageError, match=f"table.jsonl, line 2: .*{message}"):
        load("\n" + one_row(**cells), "table.jsonl").items()


@pytest.mark.parametrize(
    ("start", "end", "interval_s"),
    [
        ("1:05", "1:02:03,5", (65, 3723.5)),
        ("0,5", "1,805", (0.5, 1.805)),
        ("0.5", "1,805", (0.5, 1805)),
        ("0,125", "1 234,5", (0.125, 1234.5)),
        ("1.805", "1e3 seconds", (1.805, 1000)),
    ],
)
def test_times(load, start, end, interval_s):
    benchmark = load(one_row(start_s=start, end_s=end), "table.jsonl")
    assert benchmark.items()[0].interval_s == interval_s
    assert (benchmark.info().task, benchmark.info().headline) == ("grounding", "miou")
    assert "a 90-second long video" in benchmark.prompt(benchmark.items()[0], View((), 90)).text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "video,question,start_s,end_s,group\nv,q,1,5,9,\nv,q,1,2,\n", "line 2: it has 6 cells for 5 columns"),
        ("t.csv", 'video,question,A,answer\nv,q,x,A\nv,"q,x,A\nv,q,x,A\n', "line 3: its quotation marks"),
        ("t.csv", "video,question,A,answer,Answer\nv,q,x,A,B\n", "line 2: two columns are named answer"),
        ("t.csv", "id,video,question,A,answer\n1,v,q,x,A\n1,v,q,x,A\n", "line 3: the id 1 is also that of line 2"),
        (
            "t.csv",
            "group,video,question,A,answer\nred,v,q,x,A\nRed,v,q,x,A\n",
            "line 3: the group 'Red' is spelt 'red'",
        ),
        ("t.csv", "clip,question\nv,q\n", "no header row with the columns video and question"),
        ("t.csv", "video,question\n", "has no rows"),
        ("t.jsonl", one_row(**CHOICE) + "\n" + one_row(start_s=0, end_s=1), "line 2: the table mixes"),
        ("t.jsonl", one_row(**CHOICE) + '\n{"video": ', "line 2: this is not JSON"),
        ("t.jsonl", one_row(**CHOICE)[:-1] + ', "answer": "B"}', "two columns are named answer"),
        ("t.json", "[" * 10_000, "too deeply nested"),
        ("t.parquet", "video,question", "not a readable Parquet file"),
        ("t.xlsx", "video,question", "not a readable xlsx file"),
        ("t.xls", "video,question", "not a known kind of table"),
    ],
    ids=lambda value: value[:30],
)
def test_a_faulty_table_is_refused(load, name, content, message):
    with pytest.raises(UsageError, match=message):
        load(content, name).items()


def formatted(**formats):
    def edit(sheet):
        for cell, number_format in formats.items():
            sheet[cell].number_format = number_format

    return edit


def test_a_workbook_reads_as_it_is_shown(load):
    def edit(sheet):
        formatted(A2="000", D2="0.00", E2="0%", H2="0", I2="h:mm:ss")(sheet)
        sheet.merge_cells("G2:G3")
        sheet["XFD1048576"].number_format = "0"

    header = ["id", "video", "question", "A", "B", "answer", "group", "clip_start_s", "clip_end_s"]
    rows = [[7, "v", "q", 1.5, 0.25, "B", "g", 1.5, datetime.time(0, 1, 5)], [8, "v", "q", 1, 2, 1]]
    assert summary(load(xlsx([header, *rows], edit), "t.xlsx")) == [
        ("007", "v", "q", ("1.50", "25%"), 1, "g", 1.5, 65),
        ("8", "v", "q", ("1", "2"), 0, "g", None, None),
    ]


@pytest.mark.parametrize(
    ("value", "number_format", "message"),
    [
        (datetime.time(1, 5), "h:mm", "is held as 1:05:00"),
        (datetime.timedelta(hours=25, minutes=30), "[h]:mm:ss", "may not be meant"),
        (datetime.date(2024, 1, 2), "d-mmm", "saved as a date"),
        ("=1+1", "General", "formula with no result"),
    ],
)
def test_what_a_spreadsheet_made_of_a_time_is_refused(load, value, number_format, message):
    rows = [["video", "question", "A", "answer", "clip_end_s"], ["v", "q", "x", "A", value]]
    with pytest.raises(UsageError, match=f"row 2: clip_end_s .*{message}"):
        load(xlsx(rows, formatted(E2=number_format)), "t.xlsx").items()


@pytest.mark.parametrize(
    ("value", "number_format", "shown"),
    [
        (5, '"$"#,##0.00', "$5.00"),
        (5, r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)', "$5.00"),
        (-1234.5, r"#,##0.00;[Red]\(#,##0.00\)", "(1,234.50)"),
        (5, r"0.00\ [$€-407]", "5.00 €"),
        (0.25, "# ?/?", "1/4"),
        (1.5, r"#\ ?/?", "1 1/2"),
        (5, '0" km/h"', "5 km/h"),
        (2.5, r"General\ \m", "2.5 m"),
        (5, '0"%"', "5%"),
        (0.125, "0%", "13%"),
        (-0.5, "0.0#", "-0.5"),
    ],
)
def test_a_formatted_number_is_its_shown_text(load, value, number_format, shown):
    rows = [["video", "question", "A", "answer"], ["v", "q", value, "A"]]
    assert load(xlsx(rows, formatted(C2=number_format)), "t.xlsx").items()[0].options == (shown,)


@pytest.mark.parametrize("number_format", ["0.00E+00", "#,##0,", "[>9]0;0.0", "000-000"])
def test_another_number_format_is_refused_as_text_and_read_as_a_time(load, number_format):
    rows = [["video", "question", "A", "answer", "clip_end_s"], ["v", "q", 5, "A", 5]]
    assert load(xlsx(rows, formatted(E2=number_format)), "t.xlsx").items()[0].clip.end_s == 5
    with pytest.raises(UsageError, match=r"A \(cell C2\) has the number format"):
        load(xlsx(rows, formatted(C2=number_format)), "t.xlsx").items()


def test_a_long_cell_is_read_or_refused_for_its_length(load):
    table = "video,question,A,answer\nv,{},x,A\n".format
    assert len(load(table("x" * 150_000)).items()[0].question) == 150_000
    with pytest.raises(UsageError, match=r"line 2: a cell has more than 2,000,000 characters.*Shorten it\.$"):
        load(table("x" * 2_000_001)).items()
    assert csv.field_size_limit() == 131_072


@pytest.mark.parametrize(
    ("rows", "first"),
    [
        ([([1, 2, 3, 4], 2)], 0),
        ([([2, 1], 2), ([2, 1], 1)], 1),
        ([([0, 1, 2], 2), ([0, 1, 2], 0)], None),
        ([([1, 2, 3, 4], 2), ([7, 8], 8)], None),
        ([([1, 2, 3, 4], 2), (["x", "y"], "y")], None),
    ],
)
def test_answers_that_could_all_be_positions_are_warned_of(load, caplog, rows, first):
    items = load("\n".join(one_row(options=o, answer=a) for o, a in rows), "t.jsonl").items()
    assert [item.options[item.answer_index] for item in items] == [str(answer) for _, answer in rows]
    assert ("answer_index" in caplog.text) == (first is not None)
    assert first is None or f"a position counted from {first}" in caplog.text


@pytest.mark.parametrize(("cell", "pair_id", "headline"), [("NA", None, "accuracy"), ('"NA"', "NA", "pair_accuracy")])
def test_a_bare_na_is_no_pair_and_a_doubtful_option(load, caplog, cell, pair_id, headline):
    benchmark = load("video,question,A,B,C,answer,pair_id\n" + f'"v","Is it NA?","x","y",{cell},"A",{cell}\n' * 3)
    assert {(item.pair_id, item.options) for item in benchmark.items()} == {(pair_id, ("x", "y", "NA"))}
    assert benchmark.info().headline == headline
    assert ("the last option of 3 row(s), first at line 2, is a bare NA" in caplog.text) == (cell == "NA")


@pytest.mark.parametrize("name", ["plain.csv", "lines.jsonl", "list.json", "table.parquet", "book.xlsx"])
@pytest.mark.parametrize(
    ("limit", "message"), [("MAX_TABLE_ROWS", "more than 1 rows"), ("MAX_TABLE_BYTES", "over the limit")]
)
def test_limits(load, monkeypatch, name, limit, message):
    monkeypatch.setattr(reading, limit, 1)
    with pytest.raises(UsageError, match=message):
        load(SAVED_FORMS[name](), name).items()


def test_a_workbook_is_measured_unpacked(load, monkeypatch):
    content = SAVED_FORMS["book.xlsx"]()
    monkeypatch.setattr(workbook, "MAX_UNPACKED_BYTES", len(content))
    with pytest.raises(UsageError, match="over the limit"):
        load(content, "t.xlsx").items()


@pytest.mark.parametrize(("pair_ids", "headline"), [(["p", "p"], "pair_accuracy"), (["p", "p", None], "accuracy")])
def test_pair_accuracy_leads_only_when_every_row_is_paired(load, pair_ids, headline):
    assert load("\n".join(one_row(**CHOICE, pair_id=p) for p in pair_ids), "t.jsonl").info().headline == headline


def test_one_file_has_one_video_id_however_it_is_written(load, tmp_path):
    on_disk = tmp_path / unicodedata.normalize("NFD", "é.mp4")
    on_disk.touch()
    items = load("\n".join(one_row(**CHOICE, video=v) for v in ("é.mp4", "./é.mp4", str(on_disk))), "t.jsonl").items()
    assert [item.item_id for item in items] == ["row-1", "row-2", "row-3"]
    assert {item.video_id for item in items} == {"é.mp4"}
    assert all(item.clip.path.samefile(on_disk) for item in items)


def test_fps_is_for_folders_of_pictures(load, tmp_path):
    (tmp_path / "frames").mkdir()
    items = load("\n".join(one_row(**CHOICE, video=v, fps=3) for v in ("frames", "v.mp4")), "t.jsonl").items()
    assert [item.clip for item in items] == [Clip(tmp_path / "frames", folder_fps=3), Clip(tmp_path / "v.mp4")]


SUBRIP = (
    "1\n00:00:00,000 --> 00:00:02,000\n<i>Café</i> {x} C:\\New\n1 < 2 & 3\n\n"
    "2\n00:00:02,000 --> 00:00:03,000\nunseen\n\n3\n00:01:00,500 --> 00:01:02,000\nIn\n1984\n"
)
WEBVTT = (
    "WEBVTT\n\nSTYLE\n::cue { color: red }\n\nintro\n00:00.000 --> 00:02.000 align:start\n"
    "<v Ann><i>Café</i> {x} <00:00:01.000>C:\\New\n1 &lt; 2 &amp; 3\n\nNOTE not spoken\n\n"
    "00:02.000 --> 00:03.000\nunseen\n\n3\n00:01:00.500 --> 00:01:02.000\n \nIn\n1984\n \n"
    "last\n02:00.000 --> 02:01.000\n"
)


def subtitled(folder, content):
    (folder / "words.txt").write_bytes(content)
    rows = "video,question,A,B,answer,Subtitles\na.mp4,Who?,x,y,A,words.txt\nb.mp4,Who?,x,y,A,\n"
    (folder / "q.csv").write_text(rows)
    benchmark = Custom(folder / "q.csv")
    return [benchmark.prompt(item, View((0, 1, 60.5), 90)).text for item in benchmark.items()]


@pytest.mark.parametrize("text", [SUBRIP, WEBVTT])
@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_the_subtitles_on_screen_go_before_the_question(tmp_path, text, encoding, line_end):
    spoken, bare = subtitled(tmp_path, text.replace("\n", line_end).encode(encoding))
    assert bare == "Who?\nA. x\nB. y\nAnswer with one letter only."
    assert spoken == "This video's subtitles are listed below:\nCafé {x} C:\\New 1 < 2 & 3\nIn 1984\n" + bare


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("A transcript.", "no SubRip or WebVTT cue"),
        (SUBRIP.replace("02,000 -", "02 -"), "not every cue"),
    ],
)
def test_subtitles_that_cannot_be_read_fail_their_items(tmp_path, text, message):
    with pytest.raises(ItemError, match=message):
        subtitled(tmp_path, text.encode())
    (tmp_path / "words.txt").unlink()
    with pytest.raises(UsageError, match=r"2: subtitles 'words\.txt' is not a file"):
        Custom(tmp_path / "q.csv").items()
