import numpy as np
import openpyxl
import pyarrow.parquet
import pytest

from onnxpress.compressor.data.input_options import InputOptions
from onnxpress.compressor.data.sources import open_data
from onnxpress.runtime.data import table_formats
from onnxpress.runtime.data.tables import ColumnRoles, Table
from onnxpress.runtime.metadata import Metadata

TEXTS = ["good, very good", 'he said "no"', "fine; so-so"]
SAVED = {
    "a.csv": 'text,label\n"good, very good",1\n"he said ""no""",0\nfine; so-so,1\n',
    "a.CSV": '\ufeffText;Label\r\ngood, very good;1\r\n\r\n"he said ""no""";0\r\n"fine; so-so";1\r\n;\r\n',
    "title.csv": '"May, 2026",,\n,,\n,label,sentence\n0,1,"good, very good"\n1,0,"he said ""no"""\n2,1,fine; so-so',
    "a.tsv": 'A title\nreview\tlabel\ngood, very good \t1\nhe said "no"\t0\nfine; so-so\t1.0\n',
    "a.txt": 'sentence\tlabel\ngood, very good\t1\nhe said "no"\t0\nfine; so-so\t1\n',
    "a.jsonl": '{"text": "good, very good", "label": 1}\n\n{"label": 0, "text": "he said \\"no\\""}\n{"text": "fine; so-so", "label": 1}',  # noqa: E501
}


def open_table(tmp_path, name, text, /, **roles):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return Table.open(tmp_path / name, ColumnRoles(**roles))


@pytest.mark.parametrize("name", SAVED)
def test_every_saved_variant_gives_the_same_texts_and_labels(tmp_path, name):
    table = open_table(tmp_path, name, SAVED[name])
    assert [*table.get_text_columns().values()] == [TEXTS]
    assert list(map(float, table.labels)) == [1, 0, 1]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\n".join(TEXTS)),
        ("a.csv", "\n".join(["text", *TEXTS])),
        ("a.csv", 'text\n"good, very good"\n"he said ""no"""\nfine; so-so'),
    ],
)
def test_single_column_needs_no_delimiter(tmp_path, name, text):
    assert [*open_table(tmp_path, name, text).get_text_columns().values()] == [TEXTS]


def test_unquoted_tsv_keeps_its_quotation_marks(tmp_path):
    assert open_table(tmp_path, "a.tsv", 'text\tlabel\n"a b\t1\nc "d"\t0\n').get_text_columns() == {
        "text": ['"a b', 'c "d"']
    }


@pytest.mark.parametrize("text", ["id,a,b,class\n7,1.5,-2,cat\n8,3,4e1,Dog", "A;B;Class\n1,5;-2;cat\n3;40;Dog"])
def test_numeric_table_accepts_string_labels(tmp_path, text):
    batch = open_table(tmp_path, "a.csv", text).to_numeric_dataset().encode_labels(["dog", "cat"]).read_head(2)
    np.testing.assert_array_equal(batch.inputs[0], np.float32([[1.5, -2], [3, 40]]))
    assert batch.labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n3\n4,5", "rows of 2 cells, but one of 1"),
        ("a,b\n1,2\n3,", "sample 2 has, under b, no value"),
        ("a,b\n1,2\n3,n/a", "'n/a', not a plain number"),
        ("a;b\n1,200;2\n3;4", "thousands or decimals"),
        ("a,A\n1,2", "two columns named a"),
        ("a,label\n1,2\n2,", "sample 2 has no label"),
        ("a,label\n1,2\n2,NaN", "sample 2 has no label, but 'NaN'"),
        ("a,label\n1,2\n2,NA", "sample 2 has no label"),
        ("a,label\n1,cat\n2,#N/A", "sample 2 has no label"),
        ("a,class,label\n1,2,3", "under class or label; name one with --label-column"),
        ("a,y,label\n1,2,3", "under y or label"),
        ("a,label\n", "no samples"),
        ("", "no samples"),
        ('a,b\n1,"2\n3,4\n', "not closed"),
        ("a,b\n1,2".encode("utf-16"), "save it as UTF-8"),
        ("a,b\n" + "1,2\n" * 50, "the limit for a table is 100"),
    ],
)
def test_ambiguous_table_is_rejected_with_its_cause(tmp_path, monkeypatch, text, message):
    monkeypatch.setattr(table_formats, "MAX_TABLE_BYTES", 100)
    with pytest.raises(ValueError, match=message):
        open_table(tmp_path, "a.csv", text).to_numeric_dataset()


@pytest.mark.parametrize(
    ("text", "roles", "features", "labels"),
    [
        ("x,y,z,label\n1,2,3,4", {}, [[1, 2, 3]], [4]),
        ("x,y,z\n1,2,3", {}, [[1, 2, 3]], None),
        ("x,y\n1,2", {}, [[1]], [2]),
        ("x,y\n1,2", {"features": ["y", "x"]}, [[2, 1]], None),
        ("a,Price,date\n1,2,May", {"label": "price", "ignored": ["Date"]}, [[1]], [2]),
        ("a,index\n1,1.5\n2,1.25", {}, [[1, 1.5], [2, 1.25]], None),
        ("a,id\n1,7\n2,7", {}, [[1, 7], [2, 7]], None),
        ("0,1,2\n5,6,7", {}, [[5, 6, 7]], None),
        (",0,1\n0,5,6\n1,7,8", {}, [[5, 6], [7, 8]], None),
        ("Report,2026,,\na,b,c,label\n1,2,3,4", {}, [[1, 2, 3]], [4]),
    ],
)
def test_numeric_columns_get_their_roles(tmp_path, text, roles, features, labels):
    batch = open_table(tmp_path, "a.csv", text, **roles).to_numeric_dataset().read_head(9)
    assert (batch.inputs[0].tolist(), batch.labels if labels is None else batch.labels.tolist()) == (features, labels)


@pytest.mark.parametrize("second", ["passage", "document", "text"])
def test_query_and_its_document_are_a_pair(tmp_path, second):
    table = open_table(tmp_path, "a.csv", f"{second},query,label\nd,q,1")
    assert [*table.get_text_columns().values()] == [["q"], ["d"]]


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.csv", "title,text\nt,d"), ("a.jsonl", '{"text": "d"}\n{"text": "e", "title": "t"}')],
)
def test_column_without_a_role_is_rejected(tmp_path, name, text):
    with pytest.raises(ValueError, match="has title beside the text"):
        open_table(tmp_path, name, text).get_text_columns()
    assert [*open_table(tmp_path, name, text, ignored=["title"]).get_text_columns()] == ["text"]


def test_named_text_columns_mark_the_header(tmp_path):
    table = open_table(tmp_path, "a.csv", "a,b,c\nd,e,f", text=["b", "a"])
    assert table.get_text_columns() == {"b": ["e"], "a": ["d"]}


def test_workbook_is_read_below_its_title_and_needs_one_sheet(tmp_path):
    workbook = openpyxl.Workbook()
    for row in ([], [None, "May"], [], [None, "A", "Label"], [None, 1e-7, 1], [], [None, 1234.5, 0]):
        workbook.active.append(row)
    workbook.create_sheet("empty")
    workbook.save(path := tmp_path / "a.xlsx")
    batch = Table.open(path).to_numeric_dataset().read_head(9)
    assert (batch.inputs[0].tolist(), batch.labels.tolist()) == ([[1e-7], [1234.5]], [1, 0])
    workbook.create_sheet("other").append([5, 6])
    workbook.save(path)
    with pytest.raises(ValueError, match=r"name one, as in a\.xlsx:Sheet"):
        Table.open(path)
    assert open_data(f"{path}:other", ["x"], 1, InputOptions(), Metadata()).read_head(9).inputs[0].tolist() == [[5, 6]]


def test_parquet_lists_become_features(tmp_path):
    table = pyarrow.table({"embedding": [[1.5, 2], [3, 4]], "label": ["a", "b"]})
    pyarrow.parquet.write_table(table, path := tmp_path / "a.parquet")
    batch = Table.open(path).to_numeric_dataset().encode_labels(["b", "a"]).read_head(9)
    assert (batch.inputs[0].tolist(), batch.labels.tolist()) == ([[1.5, 2], [3, 4]], [1, 0])


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet"])
def test_damaged_binary_table_is_named(tmp_path, name):
    with pytest.raises(ValueError, match=f"cannot read .*{name}"):
        open_table(tmp_path, name, "a,b\n1,2")
