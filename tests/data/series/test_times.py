"""Times in a table of series: they order its steps, and are no values."""

import pytest

from modeling_tattention.data.series.examples import Expected
from modeling_tattention.errors import InputError
from tests.data.helpers import read


@pytest.mark.parametrize(
    ("names", "order"),
    [
        ("00:00,00:30,01:00,01:30", [0, 1, 2, 3]),
        ("1/30/20,1/31/20,2/1/20,2/2/20", [0, 1, 2, 3]),
        ("30.01.2024,31.01.2024,01.02.2024,02.02.2024", [0, 1, 2, 3]),
        ("Nov-23,Dec-23,Jan-24,Feb-24", [0, 1, 2, 3]),
        ("Jan 2023,Jul 2023,Jan 2024,Jul 2024", [0, 1, 2, 3]),
        ("2024-01-04,2024-01-03,2024-01-02,2024-01-01", [3, 2, 1, 0]),
        ("0,1,10,2", [0, 1, 3, 2]),
        ("0-10,10-20,20-30,30-40", [0, 1, 2, 3]),
        ("-100,-50,0,50", [0, 1, 2, 3]),
        ("-100ms,-50ms,0ms,50ms", [0, 1, 2, 3]),
        ("t-2,t-1,t0,t+1", [0, 1, 2, 3]),
        ("x_-2,x_-1,x_0,x_1", [0, 1, 2, 3]),
        ("t-1,t-2,t-3,t-4", [0, 1, 2, 3]),
        ("t-4,t-3,t-2,t-1", [0, 1, 2, 3]),
    ],
)
@pytest.mark.parametrize("extra", ["", "age"])
def test_a_wide_tables_steps_are_in_the_order_of_time(names, order, extra, tmp_path):
    content = f"{extra},{names},label\n30,0,1,2,3,a\n40,4,2,6,1,b\n"
    assert read(tmp_path / "a.csv", content).inputs[0].tolist() == [[step] for step in order]


def test_a_date_and_a_time_of_day_order_the_steps_together(tmp_path):
    content = "id,Date,Time,x,label\n1,2024-01-01,23:00,1,a\n1,2024-01-02,0:00,2,a\n1,2024-01-02,23:00,3,a\n"
    assert read(tmp_path / "a.csv", content).inputs[0].tolist() == [[1], [2], [3]]


def test_a_time_is_not_cut_at_its_thousands_separator(tmp_path):
    with pytest.raises(InputError, match="line 3: cannot tell whether the comma in '1,000'"):
        read(tmp_path / "a.csv", 'id,ms,time,x,label\n1,0,500,1.5,a\n1,0,"1,000",2.5,a\n')
    assert read(tmp_path / "a.csv", "id;time;x;label\n1;1,250;2;a\n1;0,5;1;a\n").inputs[0].tolist() == [[1], [2]]


def test_a_guessed_time_that_moves_rows_is_named(tmp_path, caplog):
    read(tmp_path / "a.csv", "id,T,P,label\n1,20.5,1,a\n1,21.5,2,a\n")
    read(tmp_path / "a.csv", "id,T,P,label\n1,21.5,1,a\n1,20.5,2,a\n", time_column="T")
    assert not caplog.text
    read(tmp_path / "a.csv")
    assert "in the order of column 'T'" in caplog.text


def test_a_list_of_times_is_no_channel(tmp_path):
    content = '{"timestamps": [0, 5, 9], "values": [3, 1, 2], "label": "a"}'
    assert read(tmp_path / "a.jsonl", content).inputs[0].tolist() == [[3], [1], [2]]


def test_a_header_of_uneven_times_is_no_series(tmp_path):
    examples = read(tmp_path / "a.csv", "dose,0,5,15,60\nlow,.5,.2,.4,.1\nhigh,.7,.3,.9,.1\nlow,.5,.1,.4,.2\n")
    assert examples.labels == ["low", "high", "low"]


def test_a_first_row_taken_for_a_header_of_times_is_named(tmp_path, caplog):
    read(tmp_path / "a.csv", "0.1,0.2,0.3\n0.5,0.1,0.9\n", Expected(is_text=False, needs_labels=False))
    assert "line 1 is read as a header" in caplog.text
