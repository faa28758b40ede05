"""Series as Excel, Weka, pandas, aeon and `datasets` write them."""

import zipfile
from contextlib import nullcontext

import datasets
import numpy as np
import pandas as pd
import pytest

from tattention_runtime.classification.recordings import read_series
from tattention_runtime.data.parallel.pairs import read_parallel
from tattention_runtime.data.series.schema import Expected, Layout
from tattention_runtime.data.text.word_pairs import read_word_pairs
from tattention_runtime.errors import InputError
from tests.data.helpers import documents, model, read, write

ARFF = "% a comment\n@RELATION 'a b'\n\n@attribute 't 1' numeric\n@attribute\t\"t 2\"\treal\n"
SCHEMA = "http://schemas.openxmlformats.org"


def save_workbook(path, *sheets, first='name="S0"', merged=""):
    def cell(row, column, value):
        content = f't="inlineStr"><is><t>{value}</t></is>' if isinstance(value, str) else f"><v>{value}</v>"
        return "" if value is None else f'<c r="{chr(65 + column)}{row}" {content}</c>'

    def links(kind, targets):
        kind = f"{SCHEMA}/officeDocument/2006/relationships/{kind}"
        items = "".join(f'<Relationship Id="r{n}" Type="{kind}" Target="{name}"/>' for n, name in enumerate(targets))
        return f'<Relationships xmlns="{SCHEMA}/package/2006/relationships">{items}</Relationships>'

    numbers = range(len(sheets))
    with zipfile.ZipFile(path, "w") as book:
        names = "".join(f'<sheet name="S{n}" sheetId="{n + 1}" r:id="r{n}"/>' for n in numbers)
        names = names.replace('name="S0"', first)
        spaces = f'xmlns:r="{SCHEMA}/officeDocument/2006/relationships"'
        book.writestr("_rels/.rels", links("officeDocument", ["xl/workbook.xml"]))
        book.writestr("xl/workbook.xml", f"<workbook {spaces}><sheets>{names}</sheets></workbook>")
        book.writestr("xl/_rels/workbook.xml.rels", links("worksheet", [f"worksheets/{n}.xml" for n in numbers]))
        for n, sheet in enumerate(sheets):
            rows = ["".join(cell(r, c, value) for c, value in enumerate(row)) for r, row in enumerate(sheet, 1)]
            data = "".join(f'<row r="{r}">{row}</row>' for r, row in enumerate(rows, 1))
            merges = "".join(f'<mergeCell ref="{cells}"/>' for cells in merged.split())
            content = f"<worksheet><sheetData>{data}</sheetData><mergeCells>{merges}</mergeCells></worksheet>"
            book.writestr(f"xl/worksheets/{n}.xml", content)
    return path


def values_and_labels(examples):
    return [series[:, 0].tolist() for series in examples.inputs], examples.labels


def test_excel(tmp_path, caplog):
    rows = [["My export"], [], [None, "t1", "t2", "label"], [None, 0.1, 3, "007"], [None, -2.5, None, 1]]
    rows[0].insert(0, None)
    path = save_workbook(tmp_path / "a.XLSX", [], rows, [["notes"]])
    assert values_and_labels(read(path)) == ([[0.1, 3], [-2.5]], ["007", "1"])
    assert "of 2 sheets, reading 'S1'" in caplog.text
    assert len(read(save_workbook(tmp_path / "d.xlsx", [["About this file"]], rows + rows[3:] * 2))) == 6
    path = save_workbook(tmp_path / "e.xlsx", [["word1", "word2", "score"], ["tea", "cup", 1.5]])
    assert read_word_pairs(path) == [("tea", "cup", 1.5)]
    path = save_workbook(tmp_path / "b.xlsx", [["en", "fr"], ['NA; "so", a', "1"], ["cat", "chat"]])
    assert documents(path, column="en") == ['NA; "so", a', "cat"]
    assert list(read_parallel(str(path))) == [('NA; "so", a', "1"), ("cat", "chat")]
    with pytest.raises(InputError, match="not a workbook"):
        read(tmp_path / "c.xlsx", path.read_bytes()[:99])


@pytest.mark.parametrize(
    ("content", "labels"),
    [
        ("@attribute kind_of {1, 2}\n@DATA\n0.5, 3, 1\n\n%\n4,?,2\n", ["1", "2"]),
        ("@attribute class string\n@data\n0.5,3,'a, b'\n4,?,\"l'été\"\n", ["a, b", "l'été"]),
        ("@attribute target numeric\n@data\n0.5\t3\t1.5\n4\t?\t2\n", ["1.5", "2"]),
    ],
)
def test_arff(content, labels, tmp_path):
    assert values_and_labels(read(tmp_path / "a.arff", ARFF + content)) == ([[0.5, 3], [4]], labels)


def test_sparse_arff(tmp_path):
    examples = read(tmp_path / "a.arff", ARFF + "@attribute c {No, 'Oh yes'}\n@data\n{1 3}\n{0 4, 2 'Oh yes'}\n")
    assert values_and_labels(examples) == ([[0, 3], [4, 0]], ["No", "Oh yes"])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'series,label\n"[ 0.5  3.\n -1e+01]",a\n"[4. 2. 1.]",b\n'),
        ("a.csv", 'series,label\n"[np.float64(0.5), np.float64(3.0), np.int64(-10)]",a\n"[4, 2, 1]",b\n'),
        ("a.txt", " t1  t2  t3 label\n0.5   3 -10     a\n  4   2   1     b\n"),
        ("a.json", '{"t1": [0.5, 4], "t2": [3, 2], "t3": [-10, 1], "label": ["a", "b"]}'),
    ],
)
def test_what_numpy_and_pandas_print(name, content, tmp_path):
    assert values_and_labels(read(tmp_path / name, content)) == ([[0.5, 3, -10], [4, 2, 1]], ["a", "b"])


def test_an_array_that_numpy_shortened_is_refused(tmp_path):
    with pytest.raises(InputError, match="is not a list of numbers"):
        read(tmp_path / "a.csv", "series,label\n[1. 2. ... 8. 9.],a\n")


def test_arff_of_several_channels(tmp_path):
    header = "@attribute input relational % it's nested\n@attribute t1 numeric\n@attribute t2 numeric\n@end input\n"
    examples = read(tmp_path / "a.arff", header + "@attribute c {a,b}\n@data%rows\n'1,2\\n3,4\\n5,6',a\n")
    assert (examples.inputs[0].tolist(), examples.labels) == ([[1, 3, 5], [2, 4, 6]], ["a"])


@pytest.mark.parametrize(("row", "cause"), [("1,2,3,a", "line 8: 4 field"), ("{0 1, 3 a}", "line 8: '3 a' is not")])
def test_faulty_arff(row, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        read(tmp_path / "a.arff", f"{ARFF}@attribute c {{a,b}}\n@data\n{row}\n")


@pytest.mark.parametrize("orient", ["columns", "index", "split", "records", "table"])
@pytest.mark.parametrize("index", [[7, 10, 2], ["r", "s", "u"]])
def test_json_of_pandas(orient, index, tmp_path):
    frame = pd.DataFrame({"id": [1, 1, 2], "time": [1, 0, 0], "x": [3, 0.5, 4], "label": ["a", "a", "b"]}, index)
    frame.to_json(tmp_path / "a.json", orient=orient)
    assert values_and_labels(read(tmp_path / "a.json")) == ([[0.5, 3], [4]], ["a", "b"])
    pd.DataFrame({"text": ["b", "a", "c"]}, index).to_json(tmp_path / "a.json", orient=orient)
    assert documents(tmp_path / "a.json") == ["b", "a", "c"]


@pytest.mark.parametrize(("stamps", "row"), [("false", "1,2:3,4:"), ("true", "(0,1),(1,2):(0,3),(1,4): ")])
def test_unlabelled_ts_may_end_its_rows_in_a_colon(stamps, row, tmp_path):
    path = write(tmp_path / "a.ts", f"@timeStamps {stamps}\n@classLabel false\n@data\n{row}\n")
    assert read(path, None, model()).inputs[0].tolist() == [[1, 3], [2, 4]]


def test_classes_of_datasets_keep_their_names_and_minus_one_is_none(tmp_path, caplog):
    def saved(labels):
        features = datasets.Features(text=datasets.Value("string"), intent=datasets.ClassLabel(names=["bad", "good"]))
        datasets.Dataset.from_dict({"text": list("abc"), "intent": labels}, features).to_parquet(tmp_path / "a.parquet")
        return tmp_path / "a.parquet"

    examples = read(path := saved([1, -1, 0]))
    assert (examples.inputs, examples.labels) == (["a", "c"], ["good", "bad"])
    assert "left out 1 example(s) without a label" in caplog.text
    assert read(path, None, model(is_text=True)).inputs == ["a", "b", "c"]
    assert read(path, None, Expected(labels=["0", "1"])).labels == [1, 0]  # a model that knows them by number
    with pytest.raises(InputError, match="found no labels"):
        read(saved([-1] * 3))


@pytest.mark.parametrize("cell", ["-1,234,567.5", "-1.234.567,5", "-1\xa0234\xa0567,5", "-1'234'567.5"])
def test_thousands_separators_beside_a_decimal_mark(cell, tmp_path):
    examples = read(tmp_path / "a.csv", f"id;time;x;y;label\n1;0;{cell};2;a\n1;1;;3;a\n")
    assert (examples.schema.channels, examples.inputs[0][0].tolist()) == (["x", "y"], [-1234567.5, 2])
    content = f"t1;t2;label\n{cell};{'1,234' if cell.endswith('.5') else '1.234'};a\n"
    assert read(tmp_path / "a.csv", content).inputs[0][1] == 1234


@pytest.mark.parametrize("cell", ["(1,234.5)", "1234.5-", "-$1,234.50", "($1234.5)", "-1234,5 €", "－１２３４．５"])
def test_number_formats_of_a_spreadsheet(cell, tmp_path):
    for content in (f"id;time;x;y;label\n1;0;{cell};2;a\n", f"a;{cell};2\n", f"t1;t2;label\n{cell};2;a\n"):
        assert read(tmp_path / "a.csv", content).inputs[0].ravel().tolist() == [-1234.5, 2]
    assert read_word_pairs(write(tmp_path / "a.tsv", f"tea\tcup\t{cell}\n")) == [("tea", "cup", -1234.5)]


def test_brackets_are_no_minus_in_a_label(tmp_path):
    examples = read(tmp_path / "a.csv", "id;time;x;price;label\n1;0;1.5;$5;(1)\n1;1;2.5;$7;(1)\n")
    assert (examples.inputs[0].tolist(), examples.labels) == ([[1.5, 5], [2.5, 7]], ["(1)"])


@pytest.mark.parametrize(
    "content",
    [
        "id,time,x,label\n,s,°C,\n1,0,0.5,a\n1,1,3,a\n2,0,4,b\nTotal,1,7.5,\n",
        "t1,t2,label\nmV,mV,-\n0.5,3,a\n4,,b\n4.5,3,Grand total\n",
        "a,0.5,3\nb,4,\nSum:,4.5,3\n\n",
    ],
)
def test_units_and_totals_are_no_data(content, tmp_path, caplog):
    assert values_and_labels(read(tmp_path / "a.csv", content)) == ([[0.5, 3], [4]], ["a", "b"])
    assert "left out as a row of totals" in caplog.text


def test_what_only_looks_like_units_or_totals_is_data(tmp_path):
    assert len(read(tmp_path / "a.csv", "t1,t2,label\n1,2,total\n3,4,partial\n5,6,total\n")) == 3
    assert read(tmp_path / "a.csv", "text,label\ngreat,pos\ndull,0\ntotal,1\n").inputs == ["great", "dull", "total"]
    with pytest.raises(InputError, match="line 2, column 't1': 'ERR' is not a number"):
        read(tmp_path / "a.csv", "t1,t2,label\nERR,ERR,a\n1,2,b\n3,4,a\n")


def test_a_markdown_fence_around_a_table_is_refused(tmp_path):
    for name, content in (("a.csv", "```csv\ntext\nit is\n```\n"), ("a.json", '```json\n[{"text": "a"}]\n```')):
        with pytest.raises(InputError, match="Markdown fence"):
            documents(write(tmp_path / name, content))
    assert documents(write(tmp_path / "a.md", "```\nx\n```\n")) == ["```\nx\n```\n"]


def test_a_column_may_have_one_unit(tmp_path):
    content = "id,time,wet,mass,label\n" + "".join(f"1,{row},{row % 3}%,{row % 7}.5 kg,a\n" for row in range(200))
    assert read(tmp_path / "a.csv", content).inputs[0][:2].tolist() == [[0, 0.5], [1, 1.5]]
    with pytest.raises(InputError, match="line 202, column 'mass': '500 g' is not a number"):
        read(tmp_path / "a.csv", content + "1,200,1%,500 g,a\n")
    assert values_and_labels(read(tmp_path / "a.csv", "t1,t2,label\n1 °C,2.5 °C,a\n")) == ([[1, 2.5]], ["a"])


def test_a_last_column_of_negative_numbers_is_no_label(tmp_path):
    examples = read(tmp_path / "a.csv", "1,0.5,(0.1)\n2,3,(0.4)\n")
    assert values_and_labels(examples) == ([[0.5, -0.1], [3, -0.4]], ["1", "2"])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", '{"X": [[0.5, 3, -10, 0, 1], [4, 2, 1, 0, 1]], "y": ["a", "b"]}'),
        ("a.txt", '"t1" "t2" "t3" "t4" "t5" "label"\n"1" 0.5 3 -10 0 1 "a"\n"2" 4 2 1 0 1 "b"\n'),
        ("a.csv", "# rate: 50, in Hz\n" * 30 + "t1,t2,t3,t4,t5,label\n0.5,3,-10,0,1,a\n4,2,1,0,1,b\n"),
        ("a.csv", "t1,t2,t3,t4,t5,label\n0.5,3,-10,False,TRUE,a\n4,2,1,false,True,b\n"),
    ],
)
def test_what_other_programs_write(name, content, tmp_path):
    assert values_and_labels(read(tmp_path / name, content)) == ([[0.5, 3, -10, 0, 1], [4, 2, 1, 0, 1]], ["a", "b"])


@pytest.mark.parametrize("cell", ["2'869'000", "2\u202f869\u202f000", "2,869,000", "$2,869,000", "2,869,000.0"])
def test_thousands_that_cannot_be_decimals(cell, tmp_path):
    assert values_and_labels(read(tmp_path / "a.csv", f't1,t2,label\n"{cell}",0.5,a\n'))[0] == [[2869000, 0.5]]


@pytest.mark.parametrize(
    ("cells", "separator", "decimal", "value"),
    [
        ("1.200|980", ";", None, 1200),
        ("1.200 €|3 €", ";", None, 1200),
        ("1.200|2.5", ";", None, 1.2),
        ("1.200|980", ";", ".", 1.2),
        ("1,200|980", ";", None, 1.2),
        ("1.200|2,5", "\t", None, 1200),
        ("1.200|980", ",", None, 1.2),
        ('"1,200"|980', ",", None, 1200),
        ('"1,200"|"0,5"', ",", None, 1.2),
        ("1,200|980", "\t", ",", 1.2),
    ],
)
def test_other_cells_or_the_separator_settle_a_number_with_two_readings(cells, separator, decimal, value, tmp_path):
    content = f"t1|t2|label\n{cells}|a\n".replace("|", separator)
    assert read(tmp_path / "a.csv", content, decimal=decimal).inputs[0][0, 0] == value


@pytest.mark.parametrize(("trained", "semicolons", "tabs"), [("1200", 1200, None), ("1.25", 1.2, 1.2)])
def test_the_training_data_settles_it_for_a_model(trained, semicolons, tabs, tmp_path):
    expected = model(1, read(tmp_path / "a.csv", f"t1,t2,label\n{trained},3,a\n").schema)
    assert read(tmp_path / "a.csv", "t1;t2\n1.200;980\n", expected).inputs[0][0, 0] == semicolons
    with nullcontext() if tabs else pytest.raises(InputError, match="--decimal"):
        assert read(tmp_path / "a.tsv", "t1\tt2\n1.200\t980\n", expected).inputs[0][0, 0] == tabs


@pytest.mark.parametrize("content", ["t1;t2\n2,970;980\n", "t1,t2\n1.200,980\n", "t1|t2\n1.200|980\n"])
def test_a_model_of_whole_numbers_takes_no_thousands_for_decimals(content, tmp_path):
    expected = model(1, read(tmp_path / "a.csv", "t1,t2,label\n1200,3,a\n").schema)
    with pytest.raises(InputError, match="--decimal"):
        read(tmp_path / "a.csv", content, expected)


def test_a_semicolon_that_closes_only_some_rows_makes_no_class(tmp_path):
    assert read(tmp_path / "a.csv", "t1,t2,label\n1,2,a;\n3,4,a\n5,6,b\n").labels == ["a", "a", "b"]


def test_an_npz_file_may_name_subjects(tmp_path):
    np.savez(path := tmp_path / "a.npz", X=np.ones((4, 3)), y=[0, 1, 0, 1], subjects=[7, 7, 8, 8], site=list("abab"))
    assert [read(path, group_column=name).subjects for name in (None, "site", "none")] == [[*"7788"], [*"abab"], None]


@pytest.mark.parametrize("cell", ["0.5 3 -10 0 1", '"(0.5, 3, -10, 0, 1)"'])
def test_a_list_without_brackets_is_refused(cell, tmp_path):
    with pytest.raises(InputError, match="lists without brackets"):
        read(tmp_path / "a.csv", f"signal,label\n{cell},a\n")


def test_sheets_with_the_same_columns_are_one_table_and_others_must_be_chosen(tmp_path):
    first, turned = [["t1", "t2", "label"], [1, 2, "a"]], [["February"], ["Label", "t2", "t1"], ["b", 4, 3]]
    assert values_and_labels(read(save_workbook(tmp_path / "a.xlsx", first, turned))) == ([[1, 2], [3, 4]], ["a", "b"])
    path = save_workbook(tmp_path / "a.xlsx", first, [["v1", "v2", "v3", "label"], *[[5, 6, 8, "c"]] * 4])
    with pytest.raises(InputError, match="'S0', 'S1' are tables with other columns; choose one with --train-split"):
        read(path)
    assert read_series(str(path), Layout(), Expected(), split="s1").labels == ["c"] * 4


@pytest.mark.parametrize(
    "row", ["1,2,#1%checked", "1,2,#1 % it's new, 1999", "1, 2, '#1', {0.5} % heavy", "{0 1, 1 2, 2 #1}, {2}"]
)
def test_comments_and_weights_of_arff_are_no_classes(row, tmp_path):
    examples = read(tmp_path / "a.arff", f"{ARFF}@attribute c {{a,#1}} % the class\n@data\n{row}\n3,4,'50% a'\n")
    assert values_and_labels(examples) == ([[1, 2], [3, 4]], ["#1", "50% a"])


@pytest.mark.parametrize(("name", "kind"), [("a.tmx", "TMX"), ("a.po.gz", "gettext"), ("a.MAT", "MATLAB")])
def test_a_kind_of_file_that_is_not_read_is_refused_by_its_name(name, kind, tmp_path):
    path = str(write(tmp_path / name, "one\tun\ntwo\tdeux\n"))
    for reader in (read, read_parallel, lambda path: read_parallel(path, path)):
        with pytest.raises(InputError, match=kind):
            reader(path)


@pytest.mark.parametrize("gap", ["-", "—", ".", "\\N", "N.A."])
def test_a_sign_for_no_value_is_missing_and_stays_a_label(gap, tmp_path):
    examples = read(tmp_path / "a.csv", f"t1;t2;label\n{gap};0,5;{gap}\n{gap};1,5;+\n")
    assert (str(values_and_labels(examples)[0]), examples.labels) == ("[[nan, 0.5], [nan, 1.5]]", [gap, "+"])


@pytest.mark.parametrize("first", ['name="Old" state="hidden"', 'name="README"'])
def test_a_hidden_sheet_or_one_of_notes_is_passed_over(first, tmp_path):
    sheets = ([["t1", "t2", "label"], [value, 2, "a"]] for value in (9, 1))
    assert values_and_labels(read(save_workbook(tmp_path / "a.xlsx", *sheets, first=first))) == ([[1, 2]], ["a"])


def test_a_cell_merged_downwards_holds_for_all_its_rows(tmp_path):
    rows = [["My title"], ["id", "time", "x", "label"], ["p", 0, 5, "a"], [None, 1, 3], ["q", 0, 1, "b"], [None, 1, 2]]
    path = save_workbook(tmp_path / "a.xlsx", rows, merged="A1:D1 A3:A4 A5:A6 D3:D4 D5:D9")
    assert values_and_labels(read(path)) == ([[5, 3], [1, 2]], ["a", "b"])


def test_arff_with_escapes_comments_and_a_closing_comma(tmp_path):
    rows = [r"'it\'s good, so\nsee 5\% of it',a % checked", r"'say \"no\" to C:\\new',b,"]
    examples = read(
        tmp_path / "a.arff", "\n".join(["@attribute text string", "@attribute class {a,b}", "@data", *rows])
    )
    assert (examples.inputs, examples.labels) == (["it's good, so\nsee 5% of it", 'say "no" to C:\\new'], ["a", "b"])


def test_a_bag_of_weka_has_a_row_for_each_step(tmp_path):
    header = "@attribute id {p}\n@attribute bag relational\n@attribute x real\n@attribute y real\n@end bag\n"
    examples = read(tmp_path / "a.arff", header + '@attribute class {a,b}\n@data\np,"1,2\\n3,4\\n5,7",a\n')
    assert examples.inputs[0].tolist() == [[1, 2], [3, 4], [5, 7]]


@pytest.mark.parametrize("cell", ["", "NA", "$2", "1e999", "1_0", "1,500"])
def test_a_row_among_thousands_is_read_or_refused_as_it_is_alone(cell, tmp_path):
    def outcome(before):
        try:
            return str(read(tmp_path / "a.csv", "t1;t2;label\n" + "0.5;1;a\n" * before + f"{cell};3;b\n").inputs[-1])
        except InputError as error:
            return str(error).replace(f"line {before + 2}", "its line")

    assert outcome(3000) == outcome(3)


def test_a_merged_header_or_a_tall_row_is_not_repeated(tmp_path):
    rows = [["id", "time", "x", "label"], [None, "s", "m/s"], ["p", 0, 5, "a"], [None, 1, 3], [], ["q", 0, 1, "b"]]
    path = save_workbook(tmp_path / "a.xlsx", rows, merged="A1:A2 D1:D2 A3:A5 D3:D5")
    assert values_and_labels(read(path)) == ([[5, 3], [1]], ["a", "b"])


def test_a_large_sheet_called_notes_is_the_data(tmp_path):
    notes, codes = [["text", "label"], *[["feels well", "a"]] * 20], [["code", "meaning"], ["a", "may go home"]]
    assert read(save_workbook(tmp_path / "a.xlsx", notes, codes, first='name="Notes"')).inputs == ["feels well"] * 20


def test_many_comments_need_no_header_below_them(tmp_path):
    examples = read(tmp_path / "a.csv", "# rate: 50, in Hz\n" * 30 + "0.5,0.1,3.5,0\n1.5,0.2,0.3,1\n")
    assert values_and_labels(examples) == ([[0.5, 0.1, 3.5], [1.5, 0.2, 0.3]], ["0", "1"])


@pytest.mark.parametrize(
    "table", ["t1,t2,label,gains\n5,3,a,{0}\n", "id,time,x,label,gains\n1,0,5,a,{0}\n1,1,3,a,{0}\n"]
)
def test_numbers_without_brackets_do_not_displace_the_steps(table, tmp_path):
    assert values_and_labels(read(tmp_path / "a.csv", table.format("1.0 0.5 0.5 1.0 2.0"))) == ([[5, 3]], ["a"])


def test_a_list_is_not_cut_at_its_thousands_separators(tmp_path):
    with pytest.raises(InputError):
        read(tmp_path / "a.csv", 'signal,label\n"1,234.5; 2,345.6; 3,456.7",a\n')
