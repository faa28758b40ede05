"""Times in a table of series: they order its steps, and are no values."""

import pytest

from tattention_runtime.data.series.times import read_times
from tattention_runtime.errors import InputError
from tests.data.helpers import model, read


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
        ("t2,t3,t4,t1", [3, 0, 1, 2]),
        ("Q3 2021,Q4 2021,Q1 2022,Q2 2022", [0, 1, 2, 3]),
        ("Q1 2021,Q1 2022,Q2 2021,Q2 2022", [0, 2, 1, 3]),
        ("2022Q2,2022Q1,2021Q4,2021Q3", [3, 2, 1, 0]),
        ("Q3-21,Q4-21,Q1-22,Q2-22", [0, 1, 2, 3]),
        ("3Q21,4Q21,1Q22,2Q22", [0, 1, 2, 3]),
        ("FY21 Q3,FY21 Q4,FY22 Q1,FY22 Q2", [0, 1, 2, 3]),
        ("H1 2021,H2 2021,H1 2022,H2 2022", [0, 1, 2, 3]),
        ("2023-W51,2023-W52,2024-W01,2024-W02", [0, 1, 2, 3]),
        ("Week 51,Week 52,Week 1,Week 2", [0, 1, 2, 3]),
        ("week1,week10,week11,week2", [0, 3, 1, 2]),
        ("2023M11,2023M12,2024M01,2024M02", [0, 1, 2, 3]),
        ("sales_2023_11,sales_2023_12,sales_2024_01,sales_2024_02", [0, 1, 2, 3]),
        ("sales_11_2023,sales_12_2023,sales_01_2024,sales_02_2024", [0, 1, 2, 3]),
        ("11.2023,12.2023,01.2024,02.2024", [0, 1, 2, 3]),
        ("11/2023,12/2023,1/2024,2/2024", [0, 1, 2, 3]),
        ("2023年11月,2023年12月,2024年1月,2024年2月", [0, 1, 2, 3]),
        ("2023 November,2023 December,2024 January,2024 February", [0, 1, 2, 3]),
        ("Okt 2023,Dez 2023,Mär 2024,Mai 2024", [0, 1, 2, 3]),
        ("Nov,Dec,Jan,Feb", [0, 1, 2, 3]),
        ("30 Jan,31 Jan,1 Feb,2 Feb", [0, 1, 2, 3]),
        ("11am,12pm,1pm,2pm", [0, 1, 2, 3]),
        ("1 AM,1 PM,12 AM,12 PM", [2, 0, 3, 1]),
        ("10 p.m.,11 p.m.,12 a.m.,1 a.m.", [0, 1, 2, 3]),
        ("11:00 PM,11:30 PM,12:00 AM,12:30 AM", [0, 1, 2, 3]),
        ("22h,23h,0h,1h", [0, 1, 2, 3]),
        ("22,23,0,1", [0, 1, 2, 3]),
        ("9h00,9h30,10h00,10h30", [0, 1, 2, 3]),
        ("day1_h0,day1_h12,day2_h0,day2_h12", [0, 1, 2, 3]),
        ("2200,2300,0000,0100", [0, 1, 2, 3]),
        ("22 Uhr,23 Uhr,0 Uhr,1 Uhr", [0, 1, 2, 3]),
        ("9月,12月,1月,2月", [0, 1, 2, 3]),
        ("S51,S52,S01,S02", [0, 1, 2, 3]),
        ("t03,t04,t01,t02", [2, 3, 0, 1]),
        ("30.01,31.01,01.02,02.02", [0, 1, 2, 3]),
        ("11-23,12-23,01-24,02-24", [0, 1, 2, 3]),
        ("112023,122023,012024,022024", [0, 1, 2, 3]),
        ("T3 2021,T4 2021,T1 2022,T2 2022", [0, 1, 2, 3]),
        ("Summer 2021,Winter 2021,Summer 2022,Winter 2022", [0, 1, 2, 3]),
        ("Sun 9am,Sun 3pm,Mon 9am,Mon 3pm", [0, 1, 2, 3]),
        ("Nov-15,Dec-15,Jan-15,Feb-15", [0, 1, 2, 3]),
        ("Dec-31,Jan-31,Feb-28,Mar-31", [0, 1, 2, 3]),
        ("III 2021,IV 2021,I 2022,II 2022", [0, 1, 2, 3]),
        ("Jan,Feb,Mär,Apr", [0, 1, 2, 3]),
        ('"Dec 04, 2023","Dec 11, 2023","Jan 01, 2024","Nov 27, 2023"', [3, 0, 1, 2]),
        ("Mon 27 Nov,Mon 04 Dec,Mon 11 Dec,Mon 01 Jan", [0, 1, 2, 3]),
        ("22:00-23:00,23:00-00:00,00:00-01:00,01:00-02:00", [0, 1, 2, 3]),
        ("1st,2nd,3rd,4th", [0, 1, 2, 3]),
        ("Nov FY24,Dec FY24,Jan FY24,Feb FY24", [0, 1, 2, 3]),
        ("Nov FY2024,Dec FY2024,Jan FY2024,Feb FY2024", [0, 1, 2, 3]),
        ("# t0,t1,t2,t3", [0, 1, 2, 3]),
    ],
)
@pytest.mark.parametrize("extra", ["", "age"])
def test_a_wide_tables_steps_are_in_the_order_of_time(names, order, extra, tmp_path):
    content = f"{extra},{names},label\n30,0,1,2,3,a\n40,4,2,6,1,b\n"
    assert read(tmp_path / "a.csv", content).inputs[0].tolist() == [[step] for step in order]


@pytest.mark.parametrize(
    ("names", "channels"),
    [
        ("market_1,output_1,market_2,output_2", ["market", "output"]),
        ("T1 W,T1 H,T2 W,T2 H", ["w", "h"]),
        ("q1_t1,q2_t1,q1_t2,q2_t2", ["q1", "q2"]),
        ("q1_10,q2_10,q1_11,q2_11", ["q1", "q2"]),
        ("q1_00:30,q2_00:30,q1_01:00,q2_01:00", ["q1", "q2"]),
        ("sun_1,rain_1,sun_2,rain_2", ["sun", "rain"]),
    ],
)
def test_a_wide_tables_channels_are_no_part_of_its_times(names, channels, tmp_path):
    examples = read(tmp_path / "a.csv", f"{names},label\n0,1,2,3,a\n")
    assert (examples.schema.channels, examples.inputs[0].tolist()) == (channels, [[0, 1], [2, 3]])


@pytest.mark.parametrize(
    "times",
    [
        "03/14/2024 11:00 AM|03/14/2024 12:00 PM|03/14/2024 01:00 PM",
        "12/31/23|1/2/24|1/13/24",
        "12/01/2024|13/01/2024|01/02/2024",
        "01/02/2024|02/02/2024|03/02/2024",
        "02.01.2024|01.02.2024|02.02.2024",
        "2024-01-02|2024-02-01|2024-02-02",
        "2024/1/2 9:00|2024/1/2 10:00|2024/2/1 8:00",
        "9 Jan 2024|10 Jan 2024|1 Feb 2024",
        "Dec 31, 2023|January 1, 2024|Feb 1, 2024",
        "31-Dec-23|01-Jan-24|02-Jan-24",
        "2024-01-01T12:00+09:00|2024-01-01T04:00Z|2024-01-01T00:00-05:00",
        "2024-01-01 00:00:00.000001|2024-01-01 00:00:00.000002|2024-01-01 00:00:00.000003",
        "1700000000000001000|1700000000000002000|1700000000000003000",
        "9:00 am|12:30 PM|1 pm",
        "0 days 09:00:00|0 days 10:00:00|1 days 00:00:00",
        "9:00:00|23:00:00|25:00:00",
        "09:59.5|24:00.0|59:00.0",
        "2023-W52|2024-W01|2024-W10",
        "12.2023|01.2024|02.2024",
        "2023M12|2024M1|2024M10",
        "30122023|31122023|01012024",
        "20231231_230000|20240101_000000|20240101_010000",
        "2023年12月31日 23:00|2024年1月2日 9:00|2024年1月10日 8:00",
        "31Dec2023:23:00:00|01Jan2024:00:00:00|01Feb2024:00:00:00",
        "Q4 2023|Q1 2024|Q2 2024",
        "23:00 31.12.23|09:00 01.01.24|08:00 02.01.24",
        "Day 9|Day 10|Day 11",
        "-5 s|5 s|10 s",
        "2023:12:31 23:00:00|2024:01:01 09:00:00|2024:02:01 08:00:00",
        "2023-12-31_23-00-00|2024-01-01_09-00-00|2024-02-01_08-00-00",
        "31-Dec-23 11.00.00 AM|31-Dec-23 01.00.00 PM|01-Jan-24 09.00.00 AM",
        "2024-01-01 09:00:00:090|2024-01-01 09:00:00:100|2024-01-01 09:00:01:000",
        "2024-01-01 11:00 AM PST|2024-01-01 1:00 PM PST|2024-01-02 9:00 AM PST",
        "Sun Dec 31 23:00:00 CET 2023|Mon Jan 01 09:00:00 CET 2024|Thu Feb 01 08:00:00 CET 2024",
        "[31/12/2023 23:00:00]|[01/01/2024 09:00:00]|[01/02/2024 08:00:00]",
        "Jan 1 2024 9:30 GMT+0100 (Paris)|Jan 1 2024 9:00 GMT+0000 (London)|Jan 2 2024 8:00 GMT+0100 (Paris)",
    ],
)
def test_a_long_tables_steps_are_in_the_order_of_time(times, tmp_path):
    rows = [f"1;{times.split('|')[step]};{step};a\n" for step in (1, 0, 2)]
    assert read(tmp_path / "a.csv", "id;time;x;label\n" + "".join(rows)).inputs[0].tolist() == [[0], [1], [2]]


@pytest.mark.parametrize(
    "times",
    [
        "Dec-23|Jan-24",
        "Dec|Jan",
        "30 min|1 h",
        "t-2|t-1",
        "2 days ago|3 days ago",
        "1 h before|30 min before",
        "day 1|week 1",
        "2024-01-01 09:00 PST|2024-01-01 10:00 EST",
        "24-01-31|24-02-01",
        "24/01/30|24/01/31|24/02/01",
        "13/01/2024 9:00|01/13/2024 9:00",
        "1|",
    ],
)
def test_times_that_give_no_sure_order_are_refused(times, tmp_path):
    with pytest.raises(InputError, match="--time-column none"):
        read(tmp_path / "a.csv", "id,time,x,label\n" + "".join(f"1,{time},5,a\n" for time in times.split("|")))


@pytest.mark.parametrize(
    ("times", "seconds"),
    [
        (["2024-01-01T12:00+02:00", "2024-01-01 10:00:00.25", "2024-01-02"], [0, 0.25, 50400]),
        (["9:59:59.9", "10:00:00", "100:00:00"], [0, 0.1, 324000.1]),
        (["23:59:59", "00:00:00", "00:00:01"], [0, 1, 2]),
    ],
)
def test_the_usual_times_need_no_pandas(times, seconds, monkeypatch):
    monkeypatch.delattr("tattention_runtime.data.series.times._dates")
    values = read_times(times, str).values
    assert values - values[0] == pytest.approx(seconds)


@pytest.mark.parametrize("names", ["Apr,Feb,Jan,Mar", "Q1'22,Q2'22,Q3'21,Q4'21", "15min,1d,1h,30min"])
def test_other_steps_keep_the_order_of_the_training_file(names, tmp_path):
    trained = read(tmp_path / "a.csv", f"{names},label\n0,1,2,3,a\n")
    turned = read(tmp_path / "a.csv", ",".join(names.split(",")[::-1]) + "\n3,2,1,0\n", model(1, trained.schema))
    assert trained.inputs[0].tolist() == turned.inputs[0].tolist() == [[0], [1], [2], [3]]


def test_a_date_and_a_time_of_day_order_the_steps_together(tmp_path):
    content = "id,Date,Time,x,label\n1,2024-01-01,23:00,1,a\n1,2024-01-02,0:00,2,a\n1,2024-01-02,23:00,3,a\n"
    assert read(tmp_path / "a.csv", content).inputs[0].tolist() == [[1], [2], [3]]


def test_a_time_is_not_cut_at_its_thousands_separator(tmp_path):
    content = 'id,time,x,label\n1,"1,000",2.5,a\n1,500,1.5,a\n'
    assert read(tmp_path / "a.csv", content).inputs[0].tolist() == [[1.5], [2.5]]
    assert read(tmp_path / "a.csv", "id;time;x;label\n1;1,250;2;a\n1;0,5;1;a\n").inputs[0].tolist() == [[1], [2]]


def test_a_list_of_times_is_no_channel(tmp_path):
    content = '{"timestamps": [0, 5, 9], "values": [3, 1, 2], "label": "a"}'
    assert read(tmp_path / "a.jsonl", content).inputs[0].tolist() == [[3], [1], [2]]


def test_a_header_of_uneven_times_is_no_series(tmp_path):
    examples = read(tmp_path / "a.csv", "dose,0,5,15,60\nlow,.5,.2,.4,.1\nhigh,.7,.3,.9,.1\nlow,.5,.1,.4,.2\n")
    assert examples.labels == ["low", "high", "low"]
