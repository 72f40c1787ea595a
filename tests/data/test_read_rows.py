"""Files as people save them, folders and Hub ids all become the same rows, or a message that names the cause."""

import csv
import gzip
import io
import json
import tracemalloc

import datasets
import loader
import pyarrow
import pyarrow.parquet
import pytest

from plain_rlvr.data import files, sources, templates

ROWS = [
    {"question": "Zoë’s agent, by number?", "answer": "007"},
    {"question": 'What is "half"; of one?\nGive a fraction.', "answer": "1/2"},
    {"question": "A café charges 5 € for two. One costs?", "answer": "2.50"},
    {"question": "Sodium, in capitals?", "answer": "NA"},
    {"question": "Ten cubed?", "answer": "1e3"},
    {"question": "Thirty ones?", "answer": "1" * 30},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, ["question", "answer"], delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(ROWS)
    return text.getvalue()


def read(name, flag="--data", encoding=None):
    source = files.Source(str(name), flag, flag == "--eval-data", header_names=ROWS[0], encoding=encoding)
    return [row for _, row in sources.read(source)]


def saved(tmp_path, name, content):
    path = tmp_path / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


FORMATS = {
    "rows.jsonl": JSONL,
    "lines.json": JSONL,
    "no_extension": JSONL,
    "array.json": json.dumps(ROWS, ensure_ascii=False),
    "array.jsonl": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=1),
    "by_id.json": json.dumps({f"id{index}": row for index, row in enumerate(ROWS)}),
    "pandas.json": json.dumps({key: dict(enumerate(row[key] for row in ROWS)) for key in ROWS[0]}),
    "rows.csv": table(),
    "rows.tsv": table("\t"),
    "semicolons.csv": table(";"),
    "excel.csv": "sep=;\n" + table(";"),
    "title.csv": 'Question, answer and "more: a quiz\nAutumn term,\n\n' + table(),
    "blank_rows.csv": table() + ",\n\n , \n",
    "joined.csv": table() + "\ufeffquestion,answer\n",
}
SAVES = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "big-endian utf-16": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "windows-1252": lambda text: text.replace("\ufeff", "").encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: f"\n\n{text}\n\n".encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_and_encoding_gives_the_same_rows(tmp_path, name):
    for how, save in SAVES.items():
        assert read(saved(tmp_path, name, save(FORMATS[name])), encoding="cp1252") == ROWS, how


def test_parquet_plain_and_gzipped(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS * 100), tmp_path / "a.parquet")
    whole = (tmp_path / "a.parquet").read_bytes()
    assert read(tmp_path / "a.parquet") == ROWS * 100
    assert read(saved(tmp_path, "a.parquet.gz", gzip.compress(whole))) == ROWS * 100
    for content in (whole, gzip.compress(whole)):  # as the Hub's cache names its blobs
        assert read(saved(tmp_path, "3f2a9c", content)) == ROWS * 100
    with pytest.raises(SystemExit, match="damaged Parquet"):
        read(saved(tmp_path, "cut.parquet", whole[:-20]))


def test_a_json_array_keeps_the_spelling_of_its_numbers(tmp_path):
    written = ["2.50", "1e3", "1E+3", "1e-05", "0.0000001", "-0.0", "1" * 30]
    text = "[" + ", ".join(f'{{"question": "é😀]", "answer": {number}, "more": NaN}}' for number in written) + "]"
    assert [str(row["answer"]) for row in read(saved(tmp_path, "a.json", text))] == written


@pytest.mark.parametrize("given", [None, "cp1251", "utf-16-le"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_unicode_is_read_rightly_whatever_the_flag_says(tmp_path, encoding, given):
    assert read(saved(tmp_path, "marked.jsonl", f"\ufeff{JSONL}".encode(encoding)), encoding=given) == ROWS
    assert read(saved(tmp_path, "plain.jsonl", JSONL), encoding=given) == ROWS


@pytest.mark.parametrize(
    ("encoding", "question"),
    [("gbk", "三加四等于几"), ("cp949", "삼 더하기 사"), ("cp1251", "Три плюс четыре"), ("cp1252", "Café")],
)
def test_another_encoding_is_refused_until_it_is_named(tmp_path, encoding, question):
    path = saved(tmp_path, "a.csv", f"question,answer\n{'x' * 100_000},1\n{question},7\n".encode(encoding))
    for name in (path, tmp_path):
        with pytest.raises(SystemExit, match="a.csv: line 3 is not valid utf-8.*--encoding"):
            read(name)
        data = loader.load(name, encoding=encoding)
        assert data.problems[1].prompt == question
        assert f"encoding: {encoding}" in data.report


def test_utf_16_without_a_mark_is_read_when_it_is_named(tmp_path):
    path = saved(tmp_path, "a.csv", "question,answer\nТри,3\n".encode("utf-16-le"))
    with pytest.raises(SystemExit, match="UTF-16 without a byte-order mark.*--encoding"):
        read(path)
    assert read(path, encoding="utf-16-le") == [{"question": "Три", "answer": "3"}]


def test_no_byte_of_an_apps_folder_or_a_template_is_replaced(tmp_path):
    path = saved(tmp_path, "1/question.txt", "{{ question }} Три".encode("cp1251"))
    with pytest.raises(SystemExit, match="question.txt: line 1 is not valid utf-8.*--encoding"):
        read(tmp_path)
    with pytest.raises(SystemExit, match="--prompt-template .*line 1 is not valid utf-8"):
        templates.PromptTemplate(str(path))
    assert read(tmp_path, encoding="cp1251")[0]["question"] == "{{ question }} Три"
    for encoding in ("utf-8-sig", "utf-16", "utf-32"):
        path.write_text("{{ question }} Три", encoding)
        assert read(tmp_path)[0]["question"] == templates.PromptTemplate(str(path)).text == "{{ question }} Три"


@pytest.mark.parametrize(
    ("encoding", "message"),
    [("gkb", "'gkb' is unknown"), ("hex", "'hex' is unknown"), ("ascii", "not valid ascii"), ("utf-16", "utf-16|BOM")],
)
def test_a_wrong_encoding_is_refused(tmp_path, encoding, message):
    path = saved(tmp_path, "a.csv", "question,answer\nТри,3\n".encode("cp1251"))
    with pytest.raises(SystemExit, match=message):
        loader.load(path, encoding=encoding)


@pytest.mark.parametrize("name", ["array.json", "wrapped.json", "by_id.json", "pandas.json"])
def test_the_row_limit_does_not_apply_to_a_line_of_many_rows(tmp_path, monkeypatch, name):
    monkeypatch.setattr(files, "MAX_ROW_SIZE", 150)
    monkeypatch.setattr(files, "_CHUNK_SIZE", 50)
    assert read(saved(tmp_path, name, json.dumps(json.loads(FORMATS[name])))) == ROWS


def test_tsv_from_a_script_keeps_its_quotation_marks(tmp_path):
    path = saved(tmp_path, "a.tsv", 'question\tanswer\n"Ten" in digits?\t10\n')
    assert read(path) == [{"question": '"Ten" in digits?', "answer": "10"}]


BROKEN = {
    "line.jsonl": (JSONL + '{"question": "a", "answer": \n' + JSONL, "line 7 is not valid JSON"),
    "first.jsonl": ('{"question": "a"\n' + JSONL, "line 1 is not valid JSON"),
    "list.jsonl": (JSONL + "[1, 2]\n", "line 7 is not a JSON object"),
    "deep.jsonl": ('{"question": ' + "[" * 100_000, "line 1 is not valid JSON"),
    "array.json": ('[\n{"question": "a"},\n{"question":\n oops}\n]', "line 4 is not valid JSON"),
    "cut.json": ('[\n{"question": "a"},', "line 2 is not valid JSON.*the copy is complete"),
    "comma.csv": ("question,answer\nOne?,1\nOne, two?,3\n", "line 3 has 3 cells.*double quotes"),
    "quote.csv": ('question,answer\nOne?,1\n"Two?,2\nThree?,3\n', "line 3 has a stray or unclosed quote"),
    "twice.csv": ("question,answer,answer\nOne?,1,2\n", "'answer' twice"),
    "unmarked.csv": (table().encode("utf-16-be"), "--encoding"),
    "half.csv": (table().encode("utf-16")[:-1], "line 8 is not valid utf-16"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-30], "cannot be read"),
    "book.xlsx": (b"PK\x03\x04rest", "save it as CSV"),
    "pointer.parquet": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "page.parquet": ("<html>Not found</html>", "not a valid"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_its_cause(tmp_path, name):
    content, cause = BROKEN[name]
    with pytest.raises(SystemExit, match=f"^error: --data .*{name}: .*{cause}"):
        read(saved(tmp_path, name, content))


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "lines.csv", "a.parquet"])
def test_a_row_over_the_limit_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(files, "MAX_ROW_SIZE", 100_000)
    rows = [ROWS[0], {"question": "x" * 200_000, "answer": "1"}, ROWS[1]]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    saved(tmp_path, "a.jsonl", "\n".join(map(json.dumps, rows)))
    saved(tmp_path, "a.csv", "question,answer\n" + "x" * 200_000 + ",1\n")
    saved(tmp_path, "lines.csv", 'question,answer\n"' + "x\n" * 100_000 + '",1\n')
    with pytest.raises(SystemExit, match=r"(line|row) 2 is over the limit of 0\.1 MB"):
        read(tmp_path / name)


def test_a_parquet_row_is_refused_unread_if_the_metadata_show_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_ROW_SIZE", 100_000)
    pyarrow.parquet.write_table(pyarrow.table({"question": ["x" * 200_000]}), tmp_path / "a.parquet")
    with pytest.raises(SystemExit, match="a row of row group 0 is over the limit"):
        read(tmp_path / "a.parquet")


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("a.jsonl", JSONL + '{"question": "', "x"),
        ("a.jsonl", '{"question": "Q", "unused": [', "{},"),
        ("a.jsonl", "", " "),
        ("a.json", '[{"question": "', "x"),
        ("a.json", '{\n"train": [{"question": "Q", "unused": [', "1,\n"),
        ("a.csv", "", "x"),
        ("a.csv", "question,answer\n", '"xxxxxxxxxxxxxxxx\n",'),
        ("a.tsv", "question\tanswer\n", '"xxxxxxxxxxxxxxxx\n"\t'),
    ],
    ids=range(8),
)
def test_the_row_limit_applies_while_reading(tmp_path, monkeypatch, name, start, filler):
    monkeypatch.setattr(files, "MAX_ROW_SIZE", 100_000)
    path = saved(tmp_path, f"{name}.gz", gzip.compress((start + filler * (3_000_000 // len(filler))).encode()))
    monkeypatch.setattr(files, "encoding_of", lambda *_: "utf-8")  # slow while memory is traced
    tracemalloc.start()
    try:
        with pytest.raises(SystemExit, match=r"line \d+ is over the limit"):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("depth", [300, 5000])
def test_deep_nesting_is_refused_with_its_line(tmp_path, depth):
    deep = '{"a": [[], ' * depth + "1" + "]}" * depth
    row = f'{{"question": "Q", "answer": 1, "unused": {deep}}}'
    cell = '"' + f'{{"ground_truth": {deep}}}'.replace('"', '""') + '"'
    contents = {
        "a.jsonl": f"{json.dumps(ROWS[0])}\n{row}",
        "a.json": f"[{json.dumps(ROWS[0])},\n{row}]",
        "splits.json": f'{{\n"test": [{row}]}}',
        "a.csv": f"question,reward_model\nQ,{cell}",
    }
    for name, content in contents.items():
        with pytest.raises(SystemExit, match="line 2.*nested more than 200 levels"):
            loader.load(saved(tmp_path, name, content), is_evaluation=True, answer_key="reward_model.ground_truth")


def test_brackets_in_a_string_are_not_nesting(tmp_path):
    rows = [{"question": '\\"' + "[{" * 600, "answer": "1"}]
    assert read(saved(tmp_path, "a.json", json.dumps(rows))) == rows


def test_the_header_of_a_wide_table_is_found_by_its_last_columns(tmp_path):
    names = [f"column{number}" for number in range(20_000)]
    path = saved(tmp_path, "a.csv", f"{','.join(names)},question,answer\n{'answer,' * 20_000}Q,1\n")
    assert read(path) == [dict.fromkeys(names, "answer") | {"question": "Q", "answer": "1"}]


def split_and_rows(name, flag="--data"):
    source = files.Source(str(name), flag, flag == "--eval-data", header_names={*ROWS[0], "test", "description"})
    rows = [row for _, row in sources.read(source)]
    return source.split, rows


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    ("content", "flag", "suffix", "split", "rows"),
    [
        ({"test": ROWS[:1], "train": ROWS[1:]}, "--data", "", "train", ROWS[1:]),
        ({"train": ROWS[1:], "test": ROWS[:1]}, "--eval-data", "", "test", ROWS[:1]),
        ({"train": ROWS[1:], "test": ROWS[:1]}, "--eval-data", ":train", "train", ROWS[1:]),
        ({"description": "Sums", "train": ROWS[1:], "dev": ROWS[:1]}, "--eval-data", "", "dev", ROWS[:1]),
        ({"Training": ROWS[1:], "Validation": ROWS[:1]}, "--eval-data", "", "Validation", ROWS[:1]),
        ({"train": {"a": ROWS[1]}, "test": {"b": ROWS[0]}}, "--eval-data", "", "test", ROWS[:1]),
        ({"easy": ROWS[1:], "hard": ROWS[:1]}, "--data", ":hard", "hard", ROWS[:1]),
        ({"train": ROWS}, "--eval-data", "", "train", ROWS),
        ({"data": ROWS}, "--eval-data", "", None, ROWS),
    ],
)
def test_a_json_object_of_splits(tmp_path, indent, content, flag, suffix, split, rows):
    path = saved(tmp_path, "a.json", json.dumps(content, indent=indent))
    assert split_and_rows(f"{path}{suffix}", flag) == split_and_rows(f"{tmp_path}{suffix}", flag) == (split, rows)


@pytest.mark.parametrize(
    ("content", "suffix", "message"),
    [
        (json.dumps({"easy": ROWS, "hard": ROWS}), "", "no split named 'train'.*:easy, :hard"),
        (json.dumps({"train": ROWS}), ":test", "no split named 'test'"),
        (json.dumps({"train": ROWS}) + "\n" + json.dumps({"test": ROWS}), "", "no split named 'train'"),
        (JSONL, ":test", "has no splits; remove :test"),
    ],
    ids=range(4),
)
def test_a_json_file_never_gives_another_split(tmp_path, content, suffix, message):
    with pytest.raises(SystemExit, match=message):
        read(f"{saved(tmp_path, 'a.json', content)}{suffix}")


def test_an_empty_split_is_not_replaced_by_another(tmp_path):
    assert read(saved(tmp_path, "a.json", json.dumps({"train": ROWS, "validation": []})), "--eval-data") == []


def test_an_apps_folder_has_no_splits(tmp_path):
    saved(tmp_path, "1/question.txt", "Q")
    with pytest.raises(SystemExit, match="has no splits"):
        read(f"{tmp_path}:test")


def test_the_source_records_its_split(tmp_path):
    splits("train", "test").save_to_disk(tmp_path / "saved")
    saved(tmp_path, "files/train.jsonl", JSONL)
    assert split_and_rows(tmp_path / "saved", "--eval-data")[0] == split_and_rows("word-problems:test")[0] == "test"
    assert split_and_rows(tmp_path / "files", "--eval-data")[0] == "train"
    assert split_and_rows(tmp_path / "files/train.jsonl")[0] is None


@pytest.mark.parametrize("name", ["data/train.jsonl", "data/a.json:test", "train", "/no/such/folder", ""])
def test_a_missing_file_is_not_sought_on_the_hub(name):
    with pytest.raises(SystemExit, match="no such file or folder"):
        read(name)


def test_a_folder_of_files_keeps_its_splits_apart(tmp_path):
    for name, row in zip(["data/train-0.jsonl", "data/train-1.jsonl", "data/test-0.jsonl"], ROWS, strict=False):
        saved(tmp_path, name, json.dumps(row))
    assert read(tmp_path) == ROWS[:2]
    assert read(tmp_path, "--eval-data") == read(f"{tmp_path}:test") == ROWS[2:3]


def splits(*names):
    return datasets.DatasetDict({name: datasets.Dataset.from_list([{"question": name}]) for name in names})


def test_save_to_disk_folders(tmp_path):
    datasets.Dataset.from_list(ROWS).select([3, 0]).save_to_disk(tmp_path / "one")
    splits("train", "test").save_to_disk(tmp_path / "two")
    assert read(tmp_path / "one") == [ROWS[3], ROWS[0]]
    assert read(tmp_path / "two") == [{"question": "train"}]
    assert read(tmp_path / "two:test") == [{"question": "test"}]


@pytest.mark.parametrize(
    ("name", "flag", "offered", "config", "split"),
    [
        ("org/set", "--data", ["test", "train"], None, "train"),
        ("org/set", "--data", ["test"], None, "test"),
        ("org/set", "--eval-data", ["train", "validation", "test"], None, "test"),
        ("org/set", "--eval-data", ["train", "validation"], None, "validation"),
        ("org/set", "--eval-data", ["train"], None, "train"),
        ("org/set:test", "--data", ["train", "test"], None, "test"),
        ("org/set:hard:train", "--eval-data", ["train", "test"], "hard", "train"),
        ("openai/gsm8k", "--data", ["train", "test"], "main", "train"),
    ],
)
def test_hub_ids(monkeypatch, name, flag, offered, config, split):
    hub = {(name.partition(":")[0], config): splits(*offered)}
    monkeypatch.setattr(datasets, "load_dataset", lambda *key: hub[key])
    assert read(name, flag) == [{"question": split}]


def test_a_missing_split_lists_those_there_are(monkeypatch):
    monkeypatch.setattr(datasets, "load_dataset", lambda *_: splits("easy", "hard"))
    with pytest.raises(SystemExit, match="no split named 'train'.*:easy, :hard"):
        read("org/set")


@pytest.mark.parametrize(
    ("error", "flag", "mend"),
    [
        (ConnectionError("Couldn't reach 'org/set'"), "--data", "the network.*local file$"),
        (ConnectionError("Couldn't reach 'org/set'"), "--eval-data", "--eval-every 0"),
        (ValueError("Config name is missing.\nPlease pick one: ['a', 'b']"), "--data", "'b'.*org/set:CONFIG:SPLIT"),
    ],
)
def test_hub_failures_give_a_mend(monkeypatch, error, flag, mend):
    def fail(*_):
        raise error

    monkeypatch.setattr(datasets, "load_dataset", fail)
    with pytest.raises(SystemExit, match=f"^error: {flag} org/set: .*{mend}"):
        read("org/set", flag)


def test_short_names():
    names = ["data/gsm8k_test.jsonl.gz", "openai/gsm8k:test", "BytedTsinghua-SIA/AIME-2024", "sets/v1.5/"]
    assert [sources.short_names([name])[name] for name in names] == ["gsm8k_test", "gsm8k_test", "AIME-2024", "v1.5"]
    assert list(sources.short_names(["sums.json:train", "sums.json:test"]).values()) == ["sums_train", "sums_test"]


@pytest.mark.parametrize(
    ("train", "others"),
    [
        (["gsm8ktrain.jsonl"], ["gsm8ktest.jsonl"]),
        (["mathtrain1.jsonl", "mathtrain2.json"], ["mathval.jsonl"]),
        (["trainsplit/a.jsonl"], ["testsplit/a.jsonl"]),
        (["contest.jsonl", "humaneval.jsonl", "latest.jsonl", "pretrain.jsonl"], []),
    ],
)
def test_a_split_inside_a_word_counts_beside_its_sibling(tmp_path, train, others):
    for name in train + others:
        saved(tmp_path, name, json.dumps({"question": name}))
    assert [row["question"] for row in read(tmp_path)] == train
    assert [row["question"] for row in read(tmp_path, "--eval-data")] == (others or train)
