from hypothesis import given, settings
from hypothesis import strategies as st

from shardwin.ingest.options import Options
from shardwin.ingest.sources.text.dialect import plain_dialect, sniff

NAMES = ["a", "a", "flow rate", "label", "m", "s", "V/m", "off", "Unnamed: 0", "x_1 ", "time"]
ODD_NAMES = ["", "NA", "inf", "1", "#a", '"a"', "May 1, 2020", "a;b"]
COLUMNS = [
    ["0", "1", "2", "-7", "007"],
    ["1.234", "12.500", "3"],
    ["0.5", "-1.25e-3", "1E5", "1.234"],
    ["2024-03-01", "2024-03-01 10:00:00", "2024-03-01T10:00:00.5+01:00"],
]
ODD_CELLS = ["", "NA", "x", "1,5", " 1", "1.2.3", "2024-03-01", "1", "1;"]
OPTIONS = [{}, {"label": "label"}, {"decimal": ","}, {"delimiter": ";"}, {"missing": "off"}, {"header": 0}]


@settings(max_examples=300)
@given(st.randoms(use_true_random=True), st.sampled_from(",;\t|"), st.sampled_from(OPTIONS))
def test_a_plain_table_has_the_dialect_that_sniffing_finds(rng, delimiter, given_options):
    options = Options.of(**given_options)
    columns = rng.choices(COLUMNS, k=rng.randint(2, 6))
    rows = [rng.choices(NAMES, k=len(columns))]
    rows += [[rng.choice(cells) for cells in columns] for _ in range(rng.choice([3, 8, 30]))]
    if rng.random() < 0.3:
        row = rng.choice([0, rng.randrange(len(rows))])
        rows[row][rng.randrange(len(columns))] = rng.choice(ODD_CELLS if row else ODD_NAMES)
    lines = [*map(delimiter.join, rows), ""]
    dialect = plain_dialect(lines, options)
    assert dialect is None or dialect == sniff(lines, options)


def test_tables_with_the_same_names_are_sniffed_once():
    one, other = (["time,a,b", *[f"2024-03-01 10:00,{n}.5,{n}"] * 9, ""] for n in (1, 2))
    assert plain_dialect(one, Options()) is plain_dialect(other, Options()) is not None
