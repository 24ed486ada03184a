import csv
import json
from collections import OrderedDict

import pytest
import torch
from torch import nn

from agents.loop.episode import Episode
from amc_env import InputError, analyze
from experiments.formats.action_lists import as_csv, read_action_list
from tests.networks import images, small_resnet

WIDTHS = [8, 4, 24, 18]  # of 16, 16, 24 and 24


@pytest.fixture(scope="module")
def analysis():
    return analyze(small_resnet(), images(1))


@pytest.fixture
def read(analysis, tmp_path):
    def read(text, encoding="utf-8", rank=None):
        (tmp_path / "actions").write_bytes(text.encode(encoding))
        return read_action_list(tmp_path / "actions", rank).levels(analysis)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "[0.5, 0.25, 1, 0.75]",
        '{"action_list": [0.5, "25%", 1, 0.75]}',
        '{"2.conv2": 0.75, "0.0": 0.5, "1.conv1": 0.25}',
        '{"format": "1", "action_list": [0.5, "\uff10.25", 1, 0.75]}',
        "0.5, 0.25, 1, 0.75",
        "0.5,0.25,1,0.75",
        "0,5\n0,25\n1\n0,75",
        "50% 25 % 100% 75%",
        "0.0: 0.5\n1.conv1 = 25%  # the least needed\n2.conv2 0.75",
        "0.0,0.5\n1.conv1,0.25\n2.conv2,0.75",
        "My plan;\r\n\r\nLayer;Preserve ratio\r\n2.conv2;0,75\r\n;\r\n0.0;50 %\r\n1.conv1;0,25\r\n",
        "50,0%\n25%\n100%\n75%",
        "ratio\n0,5\n0,25\n1\n0,75",
        "My plan;\n0.0;0,5\n1.conv1;0,25\n2.conv2;0,75",
        "group\twidth\n0.0\t8\n1.conv1\t4\n2.conv2\t18",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_hand_written_formats_are_read(read, text, encoding):
    assert read(text, encoding) == WIDTHS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no action list"),
        ("[0.5,", "cannot be read"),
        ("[0.5, null, 1, 1]", "preserve ratio of 1.conv1"),
        ("[50, 25, 100, 75]", "at most 1"),
        ('{"format": 9, "action_list": [1]}', "upgrade"),
        ('{"1.conv1": 0.5, "1.conv1": 0.25}', "twice"),
        ("group,ratio\n1.conv1,half", "line 2: 'half' is not a number"),
        ("group,ratio\n1.conv1,0,5", "more cells"),
        ("group,ratio\n1.conv1,", "line 2 has no preserve ratio"),
        ("group,ratio\n1.conv1,0.5\n1.conv1,0.6", "twice"),
        ("group,ratio\nconv9,0.5", "no group 'conv9'"),
        ("group,width,ratio\n1.conv1,8,0.25", "clear one of the two"),
        ("group,original_width,ratio\n1.conv1,64,0.25", "made for"),
    ],
)
def test_malformed_or_ambiguous_lists_are_refused(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("text", "entries"),
    [("0,5\n0\n0,75", [(None, 0.5), (None, 0), (None, 0.75)]), ("0;0,5\n3;0,75", [("0", 0.5), ("3", 0.75)])],
)
def test_decimal_commas_are_read_with_a_zero_ratio_and_with_numeric_layer_names(text, entries, tmp_path):
    (tmp_path / "list.csv").write_text(text)
    assert [(entry.name, entry.ratio) for entry in read_action_list(tmp_path / "list.csv").entries] == entries


def test_a_rank_is_chosen(read):
    text = json.dumps({"action_lists": [{"action_list": [1] * 4}, {"action_list": [0.5, 0.25, 1, 0.75]}]})
    assert read(text) == [16, 16, 24, 24] and read(text, rank=2) == WIDTHS
    with pytest.raises(InputError, match="no rank 3"):
        read(text, rank=3)


def test_formula_like_text_is_escaped_and_round_trips(tmp_path):
    config = {"groups": [{"name": "=1+1", "original_width": 4}], "data": "@home, sweet"}
    text = as_csv(config, [Episode(0, [0.5], [2], -0.5, 0, 0, 0, 0, 0, 0)])
    (row,) = csv.DictReader(text.splitlines())
    assert (row["group"], row["data"], row["reward"]) == ("'=1+1", "'@home, sweet", "-0.5")
    (tmp_path / "list.csv").write_text(text)
    read = read_action_list(tmp_path / "list.csv")
    assert (read.entries[0].name, read.settings) == ("=1+1", {"data": "@home, sweet"})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("group,preserve_ratio\n0,0.5\n1,0.25", {"0.0": 0.5, "1.0": 0.25}),
        ("group;preserve_ratio\n2,1;0,5\n2,1;0,25", {"2.1": 0.5, "2.10": 0.25}),
        ('{"groups": [{"name": "2.10", "original_width": "8"}], "action_list": ["0.5"]}', {"2.10": 0.5}),
        ("group;preserve_ratio\n2,1;0,5", "may be 2.1 or 2.10"),
    ],
)
def test_names_and_numbers_that_a_spreadsheet_changed_are_read(text, expected, tmp_path):
    def holding(*names):
        return nn.Sequential(OrderedDict((name, nn.Linear(8, 8)) for name in names))

    analysis = analyze(nn.Sequential(holding("0"), holding("0"), holding("1", "10"), nn.Linear(8, 2)), torch.ones(1, 8))
    (tmp_path / "list.csv").write_text(text)
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            read_action_list(tmp_path / "list.csv").levels(analysis)
    else:
        levels = read_action_list(tmp_path / "list.csv").levels(analysis)
        assert levels == [8 * expected.get(group.name, 1) for group in analysis.groups]
