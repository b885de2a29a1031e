import gzip
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import feather, parquet

from sparsefly.agents.connectome import load_connectome, tables

DATA = Path(__file__).parents[4] / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the real connectomes are not here")

# Neighbours that float64 cannot tell apart.
A, B, C = IDS = [720575940596125868, 720575940596125869, 720575940605825666]
HEADER = ["pre_root_id", "post_root_id", "neuropil", "syn_count", "nt_type"]
ROWS = [
    [A, B, "LO_R", 3, "ACH"],
    [C, A, "EB", 12, "GLUT"],
    [A, B, "ME_R", 4, "ACH"],
    [B, C, "LO_R", 5, "GABA"],
]
COUNTS = [[0, 7, 0], [0, 0, 5], [12, 0, 0]]


def text(rows=None, separator=","):
    rows = [HEADER, *ROWS] if rows is None else rows
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


@pytest.fixture
def save(tmp_path):
    def save(content, name="file.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


def assert_is_the_sample(connectome):
    assert connectome.ids.tolist() == IDS
    assert connectome.counts.toarray().tolist() == COUNTS
    assert connectome.signs.tolist() == [1, -1, -1]


SAVED = {
    "clean": text(),
    "tabs": text(separator="\t"),
    "semicolons": text(separator=";"),
    "spaces": text(separator=" "),
    "aligned": " " + text(separator="   ").replace("\n", " \n  "),
    "comma and space": text(separator=", "),
    "gzip": gzip.compress(text().encode()),
    "byte-order mark": text().encode("utf-8-sig"),
    "utf-16": text(separator="\t").encode("utf-16"),
    "crlf": text().replace("\n", "\r\n"),
    "cr": text().replace("\n", "\r"),
    "upper case": text().upper(),
    "lower case": text().lower(),
    "words in the header": text().replace("pre_root_id", "Pre Root ID"),
    "blank rows": "\n" + text().replace("\n", "\n\n,,,,\n  \n"),
    "title": "Connections, from FlyWire to date\n\n" + text(),
    "padded title": "Verbindungen für Jo;;;;\n".encode("cp1252") + text(separator=";").encode(),
    "comment": "# v783\n" + text() + "# end\n",
    "index": text([["", *HEADER], *([i, *row] for i, row in enumerate(ROWS))]),
    "index from R": text([HEADER, *([i, *row] for i, row in enumerate(ROWS))]),
    "reordered": text([row[::-1] for row in [HEADER, *ROWS[::-1]]]),
    "quoted": text([[f'"{cell}"' for cell in row] for row in [HEADER, *ROWS]]),
    "trailing separator": text([HEADER, *([*row, ""] for row in ROWS)]),
    "decimal comma": text(separator=";").replace(";12;", ";12,0;"),
    "no last newline": text().strip(),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_file_gives_the_same_result_however_it_was_saved(save, way):
    assert_is_the_sample(load_connectome(save(SAVED[way])))


@pytest.mark.parametrize("write", [parquet.write_table, feather.write_feather])
def test_arrow_formats(tmp_path, write):
    columns = dict(zip(HEADER, map(pa.array, zip(*ROWS, strict=True)), strict=True))
    columns["nt_type"] = columns["nt_type"].dictionary_encode()
    write(pa.table({**columns, "extra": [[1]] * 4}), tmp_path / "table")
    assert_is_the_sample(load_connectome(tmp_path / "table"))

    columns["pre_root_id"] = columns["pre_root_id"].cast(pa.float64(), safe=False)
    write(pa.table(columns), tmp_path / "table")
    with pytest.raises(ValueError, match=r"row 1, column 'pre_root_id'.*rounded"):
        load_connectome(tmp_path / "table")

    write(pa.table({"a": [0, 2], "b": [1, 0], "__index_level_0__": ["a", "b"]}), tmp_path / "table")
    assert load_connectome(tmp_path / "table").counts.toarray().tolist() == [[0, 1], [2, 0]]


@pytest.mark.parametrize(
    "header",
    [
        "bodyId_pre,bodyId_post,weight",
        "body_pre,body_post,weight",
        "Presynaptic_ID,Postsynaptic_ID,Connectivity",
        "source,target,count",
    ],
)
@given(st.lists(st.tuples(*[st.sampled_from([*IDS, 5])] * 2, st.integers(0, 9)), min_size=1))
def test_repeated_pairs_are_summed(save, header, rows):
    connectome = load_connectome(save(header + "\n" + text(rows)))
    expected = Counter()
    for pre, post, count in rows:
        expected[pre, post] += count
    ids = sorted({name for pair in expected for name in pair})
    assert connectome.ids.tolist() == ids
    assert connectome.counts.toarray().tolist() == [[expected[a, b] for b in ids] for a in ids]


@pytest.mark.parametrize(
    ("content", "ids"),
    [
        (text(COUNTS, " "), [0, 1, 2]),
        ("My larva\n" + text(COUNTS, ";"), [0, 1, 2]),
        (text(np.array(COUNTS, float)), [0, 1, 2]),
        (text([["", 0, 1, 2], *([i, *row] for i, row in enumerate(COUNTS))]), [0, 1, 2]),
        (f",{C},{A},{B}\n{A},0,0,7\n{B},5.0,0,0\n{C},0,12,0\n", IDS),
        ("Title,,,\ncell,x,y,z\nx,,7,\ny,,,5\nz,12,,\n", ["x", "y", "z"]),
        ("x y z\nx 0 7 0\ny 0 0 5\nz 12 0 0\n", ["x", "y", "z"]),
        ("pre,post,count\nx,y,7\ny,z,5\nz,x,12\n", ["x", "y", "z"]),
    ],
)
def test_rows_are_presynaptic(save, content, ids):
    connectome = load_connectome(save(content))
    assert connectome.ids.tolist() == ids
    assert connectome.counts.toarray().tolist() == COUNTS


def test_matrices_labelled_on_one_side_or_with_different_sides(save):
    counts, names = np.arange(25).reshape(5, 5).tolist(), list("vwxyz")
    for rows in ([names, *counts], [[n, *row] for n, row in zip(names, counts, strict=True)]):
        connectome = load_connectome(save(text(rows)))
        assert (connectome.ids.tolist(), connectome.counts.toarray().tolist()) == (names, counts)
    connectome = load_connectome(save("bodyId_pre,8,9\n7,1,2\n"))
    assert connectome.ids.tolist() == [7, 8, 9]
    assert connectome.counts.toarray().tolist() == [[0, 1, 2], [0, 0, 0], [0, 0, 0]]


BAD = {
    r"row 3, column 'pre_root_id'.*7.2E\+17 has been rounded": text().replace(
        f"\n{C}", "\n7.2E+17"
    ),
    "row 2.*ends in 000": f"pre,post,count\n{A // 1000}000,1,1\n{C // 1000}000,1,1\n",
    "row 7.*-12 is negative": "Title\n\n"
    + text().replace(f"\n{C}", f"\n \n\n{C}").replace(",12,", ",-12,"),
    "row 3.*count is missing": text().replace(",12,", ",,"),
    "row 3.*'inf' is not a finite": text().replace(",12,", ",inf,"),
    "row 3.*'1,200' may be thousands": text().replace(",12,", ',"1,200",'),
    "row 2.*'1.200' may be thousands": "0,3\n1.200,0\n",
    "row 6.*'Total' is not a whole number": text() + "Total,,,24,\n",
    "row 2.*64 bits": f"pre,post,count\n{2**63},1,1\n",
    "row 6: it has 2 cells": text() + f"{A},72\n",
    "row 1: no column is known as the count.*'strength'": text().replace("syn_count", "strength"),
    "row 1: no column is known as the sender.*'foo'": "foo,bar,baz\n1,2,3\n4,5,6\n7,8,9\n",
    "2 columns called 'count'": "pre,post,count,Count\n1,2,3,4\n",
    "no connections": text([HEADER]),
    "row 2: there are no connections": "Title\n" + text([HEADER]).strip(),
    "row 2, column '1'.*negative": "0 1\n-1 0\n",
    "row 1, column '1'.*missing": ",3,1\n2,0,4\n5,0,0\n",
    "Nor is it a square": "0 1 2\n3 4 5\n",
    "x stands twice": ",x,x\nx,0,1\ny,1,0\n",
    "is empty": " \n",
    "cut short": gzip.compress(text().encode())[:-12],
    "damaged": b"PAR1 and nothing more",
    "zip archive": b"PK\x03\x04",
    "not text": b"\x80\x04\x00\x00",
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_is_told_its_row_and_cause(save, message):
    with pytest.raises(ValueError, match=message):
        load_connectome(save(BAD[message]))


@given(st.text('0123456789,; \t\n"-.eprostcun#', max_size=40), st.booleans())
def test_no_text_ends_in_anything_but_a_result_or_a_message(save, junk, headed):
    path = save("pre,post,count\n" * headed + junk)
    try:
        outcome = load_connectome(path).counts.min() >= 0
    except ValueError as error:
        outcome = str(path) in str(error)
    assert outcome


def test_size_limits(save, tmp_path, monkeypatch):
    with save("").open("wb") as file:
        file.truncate(tables.MAX_BYTES + 1)
    with pytest.raises(ValueError, match="limit of 2,147,483,648 bytes"):
        load_connectome(tmp_path / "file.csv")
    with pytest.raises(ValueError, match="25,001 columns"):
        load_connectome(save("0," * 25_000 + "0\n"))
    monkeypatch.setattr(tables, "MAX_BYTES", 5000)
    with pytest.raises(ValueError, match="limit of 5,000 bytes"):
        load_connectome(save(gzip.compress(text().encode() * 100)))
    monkeypatch.setattr(tables, "MAX_ROWS", 3)
    feather.write_feather(pa.table({"pre": [1] * 4}), tmp_path / "long")
    with pytest.raises(ValueError, match="4 rows, and the limit is 3"):
        load_connectome(tmp_path / "long")


def test_selection_by_region_comes_before_the_sum_and_the_threshold_after(save):
    path = save(text())
    assert load_connectome(path, min_count=6).counts.toarray().tolist() == [
        [0, 7, 0],
        [0, 0, 0],
        [12, 0, 0],
    ]
    assert load_connectome(path, regions="ME_*").counts.toarray().tolist() == [[0, 4], [0, 0]]
    assert load_connectome(path, regions=["LO_R", "EB"], min_count=4).counts.data.tolist() == [
        5,
        12,
    ]
    with pytest.raises(ValueError, match=r"no region matches 'LO_L'\. The nearest: LO_R"):
        load_connectome(path, regions="LO_L")
    with pytest.raises(ValueError, match="leave no connection"):
        load_connectome(path, min_count=99)


def test_annotation_files_are_joined_by_id_and_outrank_the_edge_list(save):
    classes = save(
        f"\ufeffClasses\r\nClass;Root ID;status\r\nDN;{C};Traced\r\nKenyon cell;{A};Traced\r\n"
        f"Kenyon cell;{B};Orphan\r\nDN;9;Traced\r\n",
        "classes.csv",
    )
    types = save(f"body,type,consensus_nt\n{A},KCg,histamine\n{C},,unclear\n", "types.csv")
    path, files = save(text()), [classes, types]
    connectome = load_connectome(path, annotations=files)
    assert connectome.types.tolist() == ["KCg", "Kenyon cell", "DN"]
    assert connectome.signs.tolist() == [-1, -1, 0]
    assert load_connectome(path, annotations=files, types="Kenyon cell").ids.tolist() == [A, B]
    traced = load_connectome(path, annotations=files, types="status=Traced")
    assert (traced.ids.tolist(), traced.counts.toarray().tolist()) == ([A, C], [[0, 0], [12, 0]])


def test_regions_choose_neurons_if_only_the_annotations_have_them(save):
    regions = save("id,region\n0,AL\n1,AL\n2,MB\n", "regions.csv")
    path = save(text(COUNTS))
    assert load_connectome(path, annotations=regions, regions="AL").ids.tolist() == [0, 1]
    with pytest.raises(ValueError, match="region column"):
        load_connectome(path, regions="AL")


def test_annotations_with_a_row_for_each_left_and_right_pair(save):
    pairs = save(f"left_id,right_id,celltype\n{A},{C},KC\nno pair,{B},MBON\n", "pairs.csv")
    connectome = load_connectome(save(text()), annotations=pairs)
    assert connectome.types.tolist() == ["KC", "MBON", "KC"]
    assert connectome.annotations["side"].tolist() == ["left", "right", "right"]


@pytest.mark.parametrize(
    "labels",
    ["P\nK c\nO\n", "Type\r\nP\r\nK c\r\n\r\nO", ",0\n0,P\n1,K c\n2,O\n"],
)
def test_bare_labels_follow_the_rows_of_a_matrix(save, labels):
    connectome = load_connectome(save(text(COUNTS)), annotations=save(labels, "labels.csv"))
    assert connectome.types.tolist() == ["P", "K c", "O"]


def test_one_label_too_many_is_taken_for_a_title_and_said_to_be(save):
    with pytest.warns(UserWarning, match="'Cells', is taken as a title"):
        connectome = load_connectome(save(text(COUNTS)), annotations=save("Cells\nP\nK\nO", "l"))
    assert connectome.types.tolist() == ["P", "K", "O"]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("P\nK\n", "2 labels and no id column, for 3"),
        ("id,type\n7,P\n", "none of the ids"),
        ("id,type\n0,P\n1,K\n0,O\n", "row 4.*'O' here, but 'P' in row 2"),
        ("id,colour\n0,red\n", "no column is known as a type.*'colour'"),
        ("cell,type\n2,P\n1,K\n0,O\n", "no column is known as an id.*'cell'"),
    ],
)
def test_bad_annotations(save, labels, message):
    with pytest.raises(ValueError, match=message):
        load_connectome(save(text(COUNTS)), annotations=save(labels, "labels.csv"))


@needs_data
def test_the_hemibrain_compass():
    compass = load_connectome(DATA / "hemibrain_compass" / "hemibrain_conn_df_both.csv")
    assert (compass.counts.nnz, compass.counts.sum()) == (1932, 46842)
    assert Counter(compass.types) == {"EPG": 46, "PENa": 20, "PENb": 22, "PEG": 18}


@needs_data
def test_the_larval_mushroom_body():
    matrix = DATA / "larval_mb" / "left_adjacency.csv"
    larva = load_connectome(matrix, annotations=matrix.with_name("left_cell_labels.csv"))
    assert np.array_equal(larva.counts.toarray(), np.loadtxt(matrix))
    assert larva.counts[larva.find("P")][:, larva.find("K")].nnz == 437
