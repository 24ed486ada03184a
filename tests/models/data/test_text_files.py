import json

import pytest

from models.data import tokens
from models.data.columns import read_rows
from models.data.text_files import find_text_files
from models.data.tokens import TextEncoder
from models.errors import LoadError
from tests.tiny_transformers import VOCABULARY, tokenizer

CLASSES = {0: "NEGATIVE", 1: "POSITIVE"}
TEXTS = ["good, very good", 'a "dull"\nfilm; é']
RECORDS = [{"text": TEXTS[0], "label": 1}, {"label": "negative", "text": TEXTS[1]}]
FORMS = {
    "commas.csv": 'text,label\n"good, very good",1\n"a ""dull""\nfilm; é",0\n',
    "semicolons.csv": 'Text;Label\r\ngood, very good;1\r\n"a ""dull""\r\nfilm; é";0\r\n',
    "tabs.tsv": 'idx\tsentence\tlabel\n0\tgood, very good\t1\n1\t"a ""dull""\nfilm; é"\t0',
    "tabs.csv": 'label\ttext\n1.0\tgood, very good\n0.0\t"a ""dull""\nfilm; é"\n',
    "mark.csv": '\ufefftext,label\n"good, very good",positive\n\n,\n"a ""dull""\nfilm; é",Negative\n \n',
    "title.csv": 'Reviews\n\ntext,label\n"good, very good",1\n"a ""dull""\nfilm; é",0\n',
    "unusual.csv": 'id,opinion,verdict\n7,"good, very good",POSITIVE\n8,"a ""dull""\nfilm; é",negative\n',
    "lines.jsonl": "\n\n".join(map(json.dumps, RECORDS)),
}
INPUTS = ["input_ids", "attention_mask", "token_type_ids", "decoder_input_ids"]


def read(tmp_path, name, content, columns=(), label=None, classes=CLASSES):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_rows(tmp_path / name, columns, label, classes, has_decoder=False)


def ids(text):
    return [VOCABULARY[word] for word in text.split()]


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_rows(tmp_path, name):
    rows = read(tmp_path, name, FORMS[name])
    assert (rows.texts, rows.labels, rows.skipped) == ([(text,) for text in TEXTS], [1, 0], 0)


@pytest.mark.parametrize("delimiter", "\t,")
@pytest.mark.parametrize("last", ['the end"', '"so" it ends', "never closed"])
def test_stray_quotes_swallow_no_rows(tmp_path, delimiter, last):
    texts = ['"it starts', "in between", last]
    content = "".join(
        f"{text}{delimiter}{label}\n" for text, label in [("text", "label"), *zip(texts, "101", strict=True)]
    )
    rows = read(tmp_path, "glue.tsv", content)
    assert (rows.texts, rows.labels) == ([(text,) for text in texts], [1, 0, 1])


def test_pairs_and_rows_without_a_label(tmp_path):
    content = "hypothesis,premise,label\nb,a,1\nd,c,-1\nf,e,\nh,g,0\n"
    assert (rows := read(tmp_path, "a.csv", content)).texts == [("a", "b"), ("g", "h")] and rows.skipped == 2
    assert read(tmp_path, "a.csv", content, ["Hypothesis", "premise"]).texts == [("b", "a"), ("h", "g")]
    assert read(tmp_path, "a.csv", content, classes={}).labels is None


def test_classes_that_are_named_by_numbers(tmp_path):
    stars = {0: "1", 1: "2"}
    assert read(tmp_path, "a.csv", "text,label\na,1\nb,2\n", classes=stars).labels == [0, 1]
    assert read(tmp_path, "a.csv", "text,label\na,1\nb,0\n", classes=stars).labels == [1, 0]


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        ("body,stars\na,1\n", ["text"], "no column named 'text'.*'body', 'stars'"),
        ("title,body\na,b\n", [], "--text-column one of 'title', 'body'"),
        ("good film,1\nbad film,0\n", [], "no header"),
        ("text,label\na,1\nb,neutral\n", [], "line 3 has the label 'neutral'.*'NEGATIVE', 'POSITIVE'"),
        ("text,label\na,1\nb,2\n", [], "line 3 has the label '2'"),
        ("text,label\ngood, really,1\n", [], "line 2 has 3 cell"),
        ('text,label\n"a, b",1\n"c,0\n', [], "line 3 has a quote"),
        ("text,label\na,1\nb,-1\n", [], "-1 may be a class"),
        ("text,label\n", [], "no rows"),
        ("text,label\né,1\n".encode("utf-16"), [], "not UTF-8"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(tmp_path, content, columns, message):
    with pytest.raises(LoadError, match=message):
        read(tmp_path, "a.csv", content, columns)


def test_a_json_object_is_no_text(tmp_path):
    with pytest.raises(LoadError, match="holds lists or objects"):
        read(tmp_path, "a.jsonl", '{"translation": {"en": "a", "de": "b"}}')


def test_a_single_column_keeps_a_quoted_line_break(tmp_path):
    assert read(tmp_path, "a.tsv", 'text\n"a\nb"\nc\n').texts == [("a\nb",), ("c",)]


def test_the_splits_of_a_folder(tmp_path):
    for name in ("train.tsv", "dev.tsv", "README.txt"):
        (tmp_path / name).touch()
    assert find_text_files(tmp_path) == (tmp_path / "train.tsv", tmp_path / "dev.tsv", None)
    (tmp_path / "train.csv").touch()
    with pytest.raises(LoadError, match="has both"):
        find_text_files(tmp_path)


def test_long_rows_are_cut_and_counted():
    data = TextEncoder(tokenizer(), INPUTS, 6).rows([("good", "bad"), ("a very good film", "dull")], [1, 0])
    assert data.cut == 1 and data[1]["labels"] == 0
    assert data[0]["input_ids"].tolist() == ids("[CLS] good [SEP] bad [SEP]")
    assert data[0]["token_type_ids"].tolist() == [0, 0, 0, 1, 1]
    assert data[1]["input_ids"].tolist() == ids("[CLS] a very [SEP] dull [SEP]")


def test_a_decoder_gets_the_second_text_or_else_the_only_one():
    encoder = TextEncoder(tokenizer(special_tokens=False), INPUTS, 8, decoder_start=0)
    assert encoder.rows([("good film", "a dull plot")])[0]["decoder_input_ids"].tolist() == ids("[PAD] a dull")
    assert encoder.rows([("good film",)])[0]["decoder_input_ids"].tolist() == ids("[PAD] good")


def test_running_text_becomes_consecutive_blocks(monkeypatch):
    monkeypatch.setattr(tokens, "CHUNK_CHARACTERS", 12)
    text = "a good film\nthe plot\nis very\nslow and"
    plain, wrapped = (TextEncoder(tokenizer(special), INPUTS, 4).blocks(text) for special in (False, True))
    assert [sample["input_ids"].tolist() for sample in plain] == [ids("a good film the"), ids("plot is very slow")]
    assert len(wrapped) == 4 and wrapped[1]["input_ids"].tolist() == ids("[CLS] film the [SEP]")
    assert set(plain[0]) == {"input_ids", "attention_mask"}
