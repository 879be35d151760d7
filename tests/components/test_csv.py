"""CSV files as people save them."""

from pathlib import Path

import pytest
from support import assert_identical

from hookreg import ConfigError
from hookreg.components.data.table import CsvFile

CLEAN = "town,area,price\nZürich,81.5,412000\nBath,,1250000.5\nBath,1066.5,98500\n"


def read(text, encoding="utf-8-sig", saved_as="utf-8", **options):
    Path("t.csv").write_bytes(text.encode(saved_as))
    options = {"target": "price", "kind": "regression"} | options
    return CsvFile(Path("t.csv"), encoding=encoding, **options).read(None)


def prices(table):
    return table.columns.in_units(table.tensors[1]).flatten().tolist()


def test_a_clean_file_has_categories_standardised_numbers_and_a_flag_for_empty_cells():
    table = read(CLEAN)
    assert table.tensors[0].tolist() == [[0, 1, -1, 0], [1, 0, 0, 1], [1, 0, 1, 0]]
    assert prices(table) == pytest.approx([412000, 1250000.5, 98500])


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace("\n", ",,\n\n,,,,\n"),
        CLEAN.replace(",", " , ").replace("price", "PRICE"),
        "sep=;\nHouses, by price;;\n" + CLEAN.replace(",", ";").replace(".", ","),
        "town;area;price\nZürich;81,5;412.000 €\nbath;n/a;1.250.000,50 €\nBath;1 066,5;98.500 €",
        'town,area,price\nZürich,81.5,"$412,000"\nBath,,"$1,250,000.50"\nBath,1066.5,"$98,500"',
        ",town,area,price\n0,Zürich,81.5,4.12e5\n1,Bath,NaN,1250000.5\n2,Bath,1066.5,98500",
    ],
)
def test_a_spreadsheets_file_reads_as_the_clean_one(text):
    table, clean = read(text), read(CLEAN)
    assert_identical(table.tensors, clean.tensors)
    assert prices(table) == prices(clean)


def test_options_settle_what_the_file_leaves_open():
    text = "área;price\n1;1.234\n2;5.678"
    assert prices(read(text, "cp1252", "cp1252", decimal="comma")) == [1234, 5678]
    assert prices(read(text, decimal="point")) == pytest.approx([1.234, 5.678])
    [area] = read(text, decimal="point", categories=["área"]).columns.features
    assert area.categories == ["1", "2"]
    with pytest.raises(ConfigError, match="encoding=cp1252"):
        read(text, saved_as="cp1252")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('a,price\n1,"1,234"', r"line 2: price is '1,234', which may be 1234 or 1.234.*decimal="),
        ("a;price\n1;1.234", r"line 2: price is '1.234', which may be 1.234 or 1234.*decimal="),
        (
            CLEAN.replace("81.5", '"81,5"'),
            "line 2: area is '81,5', and the decimal mark is a point",
        ),
        (CLEAN.replace("81.5", "about 80"), r"line 2: area is 'about 80'.*DATASET.categories"),
        (CLEAN.replace("81.5", "1e999"), "line 2: area is '1e999', which is not a number"),
        (CLEAN.replace("98500", ""), "line 4: price is empty"),
        (CLEAN.replace("98500", "98,500"), "line 4: .* has 4 cells"),
        (CLEAN.replace("Bath,,", "Bath,"), "line 3: .* has 2 cells"),
        (CLEAN.replace("Bath,,", '"Bath,,'), "line 3: .* double quotes"),
        (CLEAN + "Total,1148,1760500.5", "line 5: 'Total' begins a row of totals"),
        (CLEAN.replace("area", "town"), "town names several columns"),
        (CLEAN.replace("price", "prices"), "no column price. Did you mean prices"),
        ("a,price\n1,$5\n2,€5", "line 3: price is '€5', and earlier rows are in"),
        ("id,price\n" + "".join(f"A{n},1\n" for n in range(20)), r"id is 'A0'.* 20 diff.*ignore="),
        ("a,price\n", "no rows"),
        ("\n", "is empty"),
    ],
)
def test_a_doubtful_file_is_refused_with_the_place(text, message):
    with pytest.raises(ConfigError, match=message):
        read(text)


def test_a_target_of_the_wrong_kind_is_refused():
    text = "a,price\n" + "".join(f"{n},{n}\n" for n in range(20))
    with pytest.raises(ConfigError, match="experiment=regression"):
        read(text, kind="classification")
    with pytest.raises(ConfigError, match="line 4: price is '2', and a label is 1 or 0"):
        read(text, kind="multilabel")
    assert "a numbers the rows" in read(text).notices[-1]
