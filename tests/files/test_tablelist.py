import json

import pytest

from ilp_planner import InvalidInputError, PlanningWarning, TableTraffic
from ilp_planner.files.numbers import parse_rate, parse_share, parse_size
from ilp_planner.files.tablelist import read_tables

CLEAN = "name,rows,dim,pooling\ncafé,40000000,128,2.5\nitem,1500,64,1\n"
EXPECTED = [("café", 40_000_000, 128, (2.5,)), ("item", 1500, 64, (1.0,))]
RECORDS = [{"name": n, "rows": r, "dim": d, "pooling": p[0]} for n, r, d, p in EXPECTED]


def read(tmp_path, content, name="tables.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_tables(tmp_path / name)


@pytest.mark.parametrize(
    "content",
    [
        *(
            CLEAN.encode(name)
            for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
        ),
        *(CLEAN.replace("\n", ending) for ending in ("\r\n", "\r", "\n\n,,,\n")),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",", "\t").replace("pooling", "pooling\tnotes, owner, team, date, table, id"),
        "# encoding: cp1252\n" + CLEAN,
        CLEAN + "# a note\n" * 30 + "# \0\n",
        CLEAN.replace(",", ";").replace("pooling", "pooling;Notes, misc (a, b, c, d, e, f)"),
        '"Table\nname";"Num\nrows";"Embedding\ndim";pooling\ncafé;40M;128;2,5\nitem;1500;64;1',
        "Notes, with commas, in prose\n" * 12 + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t") + "# notes, with commas, in prose\n" * 12,
        "Our tables, Q3\n\n" + CLEAN,
        "sep=;\nname;rows;dim;pooling\ncafé;40.000.000;128;2,5\nitem;1.500;64;1\n",
        "name;rows;dim;pooling\ncafé;4,00E+07;128;2,5\nitem;1 500;64,0;\n",
        "Owner,Embedding Dim,NUM_EMBEDDINGS,Name,Pooling\n"
        'me,128,"40,000,000",café,2.5\n,64,"1,500",item\n',
        "name,rows,dim,pooling\ncafé,4e7,128,2.5\nitem,1.5k,64.0,1\n",
        "name,rows,dim,pooling\n# note\ncafé,40M,128,2.5\nitem,1_500,64,1\n",
        json.dumps(RECORDS),
        json.dumps({"tables": RECORDS}, indent=2).encode("utf-16"),
        json.dumps(
            {
                r["name"]: {"num_embeddings": r["rows"], "dim": r["dim"], "pooling": [r["pooling"]]}
                for r in RECORDS
            }
        ),
        "\n".join(map(json.dumps, RECORDS)),
    ],
    ids=lambda _: "",
)
@pytest.mark.filterwarnings("ignore::ilp_planner.PlanningWarning")
def test_a_file_as_people_save_it_reads_as_the_clean_one(content, tmp_path):
    assert [(t.name, t.rows, t.dim, t.pooling) for t in read(tmp_path, content)] == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("name", ["ÄÖÜ", "prix_€", "用户", "пользователь"])
def test_a_short_file_keeps_its_names_in_every_encoding(name, encoding, tmp_path):
    assert read(tmp_path, f"name\trows\tdim\n{name}\t100\t8".encode(encoding))[0].name == name


def test_lists_of_pooling_factors_do_not_hide_the_delimiter(tmp_path):
    rows = "".join(f"t{n}\t{n + 1},429\t8\t1|30|2\n" for n in range(30))
    last = read(tmp_path, "name\trows\tdim\tpooling\n" + rows)[-1]
    assert (last.rows, last.pooling) == (30_429, (1, 30, 2))


def test_optional_columns(tmp_path):
    (table,) = read(
        tmp_path,
        "name,rows,dim,pooling,mode,dtype,optimizer,features,types,kernels\n"
        "a,9,8,3,MEAN,Float16,Row-wise Adagrad,2,RW|table wise,fused\n",
    )
    assert (table.pooling, table.features, table.mode, table.dtype) == (
        (3, 3),
        ("a_0", "a_1"),
        "mean",
        "fp16",
    )
    assert (table.optimizer, table.sharding_types, table.kernels) == (
        "rowwise_adagrad",
        ("row_wise", "table_wise"),
        ("fused",),
    )


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("name,rows,dim\na,many,8", "line 2, column 'rows': 'many' is not a number"),
        ("name,rows,dim\n\na,-5,8", "line 3, column 'rows': '-5' must not be negative"),
        ("name,rows,dim\na,10.5,8", "'10.5' is not a whole number"),
        ("name,rows,dim\na,1e99,8", "must be from 1 to 4,503,599,627,370,496"),
        ("name,rows,dim\na,,8", "column 'rows': '' is empty"),
        ("name,rows,dim\na,1.000,8", "'1.000' could be 1 or 1000"),
        ("name\trows\tdim\tpooling\na\t9\t8\t1,234", "'1,234' could be 1.234 or 1234"),
        ("name,rows,dim\na,40,000,000,8", "line 2: 5 cells under 3 columns"),
        ("name,rows,dim,pooling,mode\na,1,500,64,,", "line 2: 6 cells under 5 columns"),
        ("name,rows,dim\na,9,8\na,9,8", "line 3, column 'name': 'a' is also on line 2"),
        ("name,rows,dim\na.b,9,8", "TorchRec allows no '.'"),
        ("name,rows,dim,mode\na,9,8,max", "'max' is not one of sum, mean"),
        ("name,rows,dim,pooling\na,9,8,mean", "Put it under `mode`"),
        ("name,rows,dim,pooling\na,9,8,nan", "'nan' is not a number"),
        ("name,rows,num_embeddings,dim\na,9,9,8", "are both rows"),
        ("name,rows\na,9", "lacks dim"),
        ("(x)", "has no header"),
        ('name,rows,dim,note\na,9,8,"big\nb,9,8,\n', "line 2: the quotation mark before 'big'"),
        ('name,rows,dim,note\na,9,8,"big\nb,9,8,5"\nc,9,8,', "line 2: the quotation mark"),
        ('name,rows,dim,note\na,9,8,"big\nb,9,8,"ok"\nc,9,8,', "line 2: the quotation mark"),
        ('name,rows,dim,note,pooling\na,9,8,"big,30', "line 2: the quotation mark"),
        ('"Our tables\nname,rows,dim\na,9,8', "line 1: the quotation mark"),
        ('name,note,rows,dim\na,"big, old,100,64\nb,"small",200,32', "line 2: the quotation mark"),
        ('note,name,rows,dim\n"oops,a,100,64\nx",b,200,32', "line 2: the quotation mark"),
        ('name,rows,dim,note\na,9,8,"\nb,1\'000,8,"\nc,9,8,', "line 2: the quotation mark"),
        ('name,rows,dim,"note\na,9,8,x\nb,9,8,"y"\nc,9,8,', "line 1: the quotation mark"),
        ("name,rows,dim\n# rows in millions\na,70,8", "line 2: the title '# rows in millions'"),
        ("Rows in millions\nname,rows,dim\na,70,8", "line 1: the title 'Rows in millions' gives"),
        *((f"name,rows ({unit}),dim\na,9,8", "is not known") for unit in ("100k", "万", "10^5")),
        ('name,rows,dim,pooling\na,9,8,"1,30"\nb,9,8,2.5', "could be one number or several"),
        ('name,rows,dim,pooling\na,9,8,"1,20,300"', "could be one number or several"),
        ("name,rows,dim,pooling\na,9,8,10 200", "could be one number or several"),
        ('name,rows,dim,pooling\na,9,8,"1,000"\nb,9,8,"1,2"', "could be 1 or 1000"),
        ("name,rows,dim,pooling,note\na,9,8,[1,2]", "is part of a list"),
        ("name,rows (GB),dim\na,9,8", "line 1: the unit of 'rows (GB)' is not known"),
        ("name,rows [GB],dim\na,9,8", "the unit of 'rows [GB]' is not known"),
        ("name,rows,dim,distinct_share (% of batch)\na,9,8,0.6", "is not known"),
        ("Tables (millions)\nname,rows,dim\na,70,8", "gives a unit"),
        (",,,%\nname,rows,dim,distinct_share\na,9,8,0.6", "line 1: the title '%' gives a unit"),
        ("Shares in %\nname,rows,dim,distinct_share\na,9,8,0.6", "gives a unit"),
        ("name,rows (M),dim\na,9k,8", "'9k' has another unit than its column"),
        ('name,rows,dim,pooling\na,9,8,"100,000"\nb,9,8,"1,2"', "could be 100 or 100000"),
        ('name,rows,dim,pooling\na,9,8,"100,000"\nb,9,8,"[1,2]"', "could be 100 or 100000"),
        ("name;rows;dim;pooling\na;9;8;100,000", "could be 100 or 100000"),
        ('name,rows,dim,pooling\na,9,8,"[100,000]"', "could be one number or several"),
        ('name,rows,dim,pooling,features\na,9,8,"1,2",2', "could be one factor or two"),
        ("name,rows,dim\na,9,8\n,9,8", "line 3, column 'name': '' is empty"),
        ("name,rows,dim\n", "lists no tables"),
        (
            '[\n{"name": "a", "rows": 9, "dim": 8},\n{"name": "b", "rows": true, "dim": 8}]',
            "entry 2, column 'rows'",
        ),
        ('{"a": {"rows": 9, "dim": 8}, "a": {"rows": 7, "dim": 8}}', "is also on entry 1"),
        ('[{"name": "a", "rows": 9', "not complete JSON"),
        ("[" * 10**5, "nested deeper"),
        ("name,rows,dim\n" + "a,9,8\n" * 50_001, "limit of 50,000"),
        ("name,rows,dim\n" + "," * 5_000_000 + "a", "limit of 5,000,000 cells"),
        (b"PK\x03\x04", "Save it as CSV"),
    ],
    ids=lambda _: "",
)
def test_a_bad_file_is_refused_with_the_line_the_column_and_the_value(content, words, tmp_path):
    with pytest.raises(InvalidInputError) as raised:
        read(tmp_path, content)
    assert words in str(raised.value)


FULL = "name,rows,dim,pooling,comment\nuser,70000,64,3,big\n{}\nitem,9000,16,1.5,new"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (FULL.format("shop,2,500,32,1"), "'2,500' may be one value of 'rows'"),
        (FULL.format("shop,2,128,32,1"), "'2,128' may be"),
        (FULL.format("shop,2,048,32"), "'2,048' may be"),
        ("name,rows,dim,pooling,features\na,9,8,1.5,1\nb,1,512,000,32", "'1,512' may be"),
        (FULL.format("shop,1,5k,32,1"), "'1,5k' may be"),
        (FULL.format("shop,2500,1,024,1"), "'1,024' may be one value of 'dim'"),
        (FULL.format("shop,2500,32,2,5"), "'2,5' may be one value of 'pooling'"),
        (FULL.format("shop,2500,32,1,30").replace(",", "|"), "'1|30' may be"),
        (FULL.format("shop,2,500,32,1,"), "6 cells under 5 columns"),
        ("name,rows,dim,pooling,team\na,7000,64,3,ads\nshop,2,500,32,1", "'2,500' may be"),
        ("name,rows,dim,pooling,team\na,7000,64,3\nshop,2,500,32,1", "'2,500' may be"),
        ("name,dim,rows,notes\na,8,7000,\nshop,32,2,500\nb,32,3,500", "'2,500' may be"),
        ("name,rows,dim,pooling,owner,note\na,9,8,1,,\nb,1,500,000,32,1", "'1,500' may be"),
        ("name,dim,rows (M),note\na,8,7,\nshop,32,2,5", "'2,5' may be"),
    ],
)
def test_a_value_that_the_delimiter_splits_is_refused(content, words, tmp_path):
    with pytest.raises(InvalidInputError, match="line 3") as raised:
        read(tmp_path, content)
    assert words in str(raised.value)


@pytest.mark.parametrize(
    ("content", "size"),
    [
        (FULL.format("shop,2,500,32,tiny"), (2, 500)),
        (FULL.format("shop,200,128,4,"), (200, 128)),
        (FULL.format("shop,200,128,4"), (200, 128)),
        (FULL.format('shop,"2,500",32,1'), (2500, 32)),
        (FULL.format("shop,2.0,500,32.0,1"), (2, 500)),
        ("name,rows,dim,pooling,priority\na,7000,64,3,1\nshop,200,128,4,2", (200, 128)),
        ("name,rows,dim\na,7000,64,,\nshop,200,128,,", (200, 128)),
    ],
)
@pytest.mark.filterwarnings("ignore::ilp_planner.PlanningWarning")
def test_a_small_table_is_not_taken_for_a_split_value(content, size, tmp_path):
    shop = read(tmp_path, content)[1]
    assert (shop.rows, shop.dim) == size


@pytest.mark.parametrize("cells", ["2,500,32", "12,800,64", "2,500,10", "1,234,567,32"])
def test_a_row_that_is_whole_in_either_reading_gets_a_warning(cells, tmp_path):
    rows, dim, *_ = cells.split(",")
    with pytest.warns(PlanningWarning, match=f"On line 3, '{rows},{dim}' may be one value"):
        tables = read(tmp_path, f"name,rows,dim,pooling,features\na,7000,10,3.5,1\nshop,{cells}")
    assert (tables[1].rows, tables[1].dim) == (int(rows), int(dim))


@pytest.mark.parametrize(
    "label",
    ["{} %", "{}%", "% {}", "{} [%]", "{}_pct", "{} in %", "{}, percent", "{} \uff08\uff05\uff09"],
)
@pytest.mark.parametrize("cell", ["0.6", "0.6%"])
@pytest.mark.filterwarnings("error")
def test_a_share_is_in_per_cent_however_its_label_says_so(label, cell, tmp_path):
    labels = ",".join(f'"{label.format(n)}"' for n in ("distinct_share", "cache_load_factor"))
    (table,) = read(tmp_path, f"name,rows,dim,{labels}\na,9,8,{cell},{cell}")
    assert (table.traffic.distinct_share, table.cache_load_factor) == (0.006, 0.006)


@pytest.mark.parametrize(
    "label", ["rows [k]", "rows_k", "Rows in thousands", "rows / 1000", "rows x1000", "rows '000"]
)
@pytest.mark.filterwarnings("error")
def test_a_unit_needs_no_parentheses(label, tmp_path):
    assert read(tmp_path, f"name,{label},dim\na,1.5,8")[0].rows == 1500


def test_a_share_of_the_rows_beside_the_rows_is_another_column(tmp_path):
    with pytest.warns(PlanningWarning, match="left out: 'rows %'"):
        assert read(tmp_path, "name,rows %,rows,dim\na,100,9,8")[0].rows == 9


def test_a_misspelt_column_is_not_ignored_in_silence(tmp_path):
    with pytest.warns(PlanningWarning, match="'poolng' is ignored. Did you mean 'pooling'"):
        read(tmp_path, "name,rows,dim,poolng\na,9,8,3")


def test_sizes_rates_and_shares():
    assert [parse_size(text, "") for text in ("40GiB", "40 GB", "0.5tib")] == [
        40 * 2**30,
        40 * 10**9,
        2**39,
    ]
    assert [parse_rate(text, "") for text in ("200Gb/s", "25GB/s")] == [25 * 10**9] * 2
    assert parse_share("15%", "") == parse_share("0.15", "")
    for bad in ("40", "40G"):
        with pytest.raises(InvalidInputError, match="needs a unit"):
            parse_size(bad, "--hbm")


@pytest.mark.parametrize(
    "row",
    [
        *("Total,40001500,192,3.5", "Total,40M,192,", "TOTAL:,40.0M,96,", "Total,,,", "Sum,~40M,,"),
        *("Grand total,41000000,192,", "Total (2 tables),40M,,", "Summe,40001500,192,"),
        *("**Total**,40M,192,", "Total embeddings,40M,192,", "ebc Total,40M,192,", ",# old,9,8"),
        *(",40001500,,", "# Total,40001500,192,", "#old,100,8,1", "# old,1,000,8,1,2"),
    ],
)
@pytest.mark.parametrize("at", [1, 3])
def test_totals_and_comments_are_left_out_and_named(row, at, tmp_path):
    lines = CLEAN.splitlines()
    lines.insert(at, row)
    with pytest.warns(PlanningWarning, match=f"left out, as totals or comments: line {at + 1} "):
        tables = read(tmp_path, "\n".join(lines))
    assert [(t.name, t.rows, t.dim, t.pooling) for t in tables] == EXPECTED


def test_each_section_may_have_its_subtotal(tmp_path):
    rows = "a,700,8\nb,500,8\nSubtotal,1200,16\nc,30,8\nd,43,8\nSubtotal,73,16\nTotal,1.3k,32"
    with pytest.warns(PlanningWarning, match="line 4 .*line 7 .*line 8 "):
        assert [t.name for t in read(tmp_path, "name,rows,dim\n" + rows)] == list("abcd")


def test_a_table_may_be_named_total_or_be_numbered_with_a_hash(tmp_path):
    with pytest.warns(PlanningWarning, match="'total' on line 4 is read as a table"):
        named = read(tmp_path, CLEAN + "total,1000,16,1\n")
    assert [table.rows for table in named] == [40_000_000, 1500, 1000]
    with pytest.warns(PlanningWarning, match="columns are left out: 'ticket', 'owner'"):
        assert read(tmp_path, "ticket,name,rows,dim,owner\n#12,a,9,8,me")[0].name == "a"


@pytest.mark.parametrize(
    ("label", "cell", "rows"),
    [
        *((f"Rows ({unit})", "70", 70 * 10**6) for unit in ("millions", "M", "in Mio.", "x1e6")),
        *((f"Rows ({unit})", "70", 70 * 10**6) for unit in ("Mln", "\u00d710⁶", "10**6")),
        *((f"rows ({unit})", "1.5", 1500) for unit in ("k", "thousands", "'000", "x 1,000")),
        ("rows (bn)", "0.25", 250 * 10**6),
        ("rows (millions of ids)", "70M", 70 * 10**6),
        ("rows (approx.)", "70", 70),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_labels_unit_multiplies_its_column(label, cell, rows, tmp_path):
    assert read(tmp_path, f'name,"{label}",dim\na,{cell},8')[0].rows == rows
    assert read(tmp_path, json.dumps([{"name": "a", label: cell, "dim": 8}]))[0].rows == rows


def test_a_percentage_is_read_and_an_unknown_remark_is_named(tmp_path):
    with pytest.warns(PlanningWarning, match=r"remark in 'rows \(Q3\)' is not a known unit"):
        (table,) = read(tmp_path, "name,rows (Q3),dim,cache load factor (%)\na,9,8,35")
    assert (table.rows, table.cache_load_factor) == (9, 0.35)


@pytest.mark.parametrize("cell", ["[1,2]", "(1,2)", "{1,2}", "[1, 2]", "1, 2", "(1;2)", "1|2"])
def test_a_list_of_pooling_factors_is_no_decimal_number(cell, tmp_path):
    tables = read(tmp_path, f'name,rows,dim,pooling\na,9,8,"{cell}"\nb,"1,500",8,2.5')
    assert [(t.rows, t.pooling) for t in tables] == [(9, (1, 2)), (1500, (2.5,))]


@pytest.mark.filterwarnings("ignore::ilp_planner.PlanningWarning")
def test_notes_may_have_several_lines_and_harmless_quotation_marks(tmp_path):
    rows = 'a,9,8,"two\nlines, 3, more"\nb,9,8,5" wide\nc,9,8,"big" one\nd,9,8,"last\n'
    assert [t.name for t in read(tmp_path, "name,rows,dim,note\n" + rows)] == list("abcd")


def test_a_blank_among_pooling_factors_is_one_with_a_warning(tmp_path):
    with pytest.warns(PlanningWarning, match="no pooling for café, so 1 is assumed"):
        tables = read(tmp_path, CLEAN.replace("2.5", "n/a"))
    assert tables[0].pooling == (1.0,)


@pytest.mark.parametrize(
    ("content", "tables", "words"),
    [
        ("a,1200000,8\nb,200000,8\nTotal,1M,8\nAverage,700k,8", "ab", "line 4 .*line 5 "),
        ("a,700,8\na Total,700,8\nb,50,8\nb Total,50,8\nGrand Total,750,16", "ab", "line 6 "),
        ("a,1200000,8\ntotal,1M,8", "a", "left out, as totals or comments: line 3"),
        ("a,1000,64\nb,2000,64\ntotal,5000,128", ["a", "b", "total"], "is read as a table"),
        ("a,10,8\nb,20,8\ntotal spend,31,8", ["a", "b", "total spend"], "is read as a table"),
        ("a,1000000,8\nsum,950000,8", ["a", "sum"], "'sum' on line 3 is read as a table"),
    ],
)
def test_a_spreadsheets_summary_rows_are_told_from_tables(content, tables, words, tmp_path):
    with pytest.warns(PlanningWarning, match=words):
        assert [t.name for t in read(tmp_path, "name,rows,dim\n" + content)] == list(tables)


@pytest.mark.parametrize(
    ("content", "pooling", "words"),
    [
        ("z,5,8\nname,rows,dim\na,100000,8", 1, r"left out, .*: line 1 \('z'\)"),
        ("name,rows,dim,\na,100000,8,30", 1, "left out: 'column 4'"),
        ('{"more": [], "tables": {"a": {"rows": 1e5, "dim": 8}}}', 1, "left out: 'more'"),
        ("name,rows,dim,pooling (K)\na,100000,8,20", 20, "is not a known unit"),
        ("name,rows,dim (32-bit floats)\na,100000,8", 1, "is not a known unit"),
        ('name,rows,dim,pooling\na,"100,000",8,"1,2"', 1.2, "line 2 is one decimal number"),
    ],
)
def test_what_is_left_out_or_assumed_is_said(content, pooling, words, tmp_path):
    with pytest.warns(PlanningWarning, match=words):
        (table,) = read(tmp_path, content)
    assert (table.name, table.rows, table.dim, table.pooling) == ("a", 100_000, 8, (pooling,))


def test_a_markdown_table_and_a_note_of_two_lines_before_the_numbers_are_read(tmp_path):
    assert read(tmp_path, "| name | rows | dim |\n|---|---:|:-:|\n| a | 9 | 8 |")[0].rows == 9
    with pytest.warns(PlanningWarning, match="'note'"):
        assert read(tmp_path, 'note,name,rows,dim\n"two\nlines",a,9,8')[0].rows == 9


@pytest.mark.parametrize(
    "text",
    [
        "name,rows,dim,mode,distinct_share,row_skew,peak_ratio\na,9,4,sequence,0.024,2.8,1.5",
        "name,rows,dim,Mode,Distinct share,Row skew,Peak ratio\na,9,4,NONE,2.4 %,2.8x,1.5\u00d7",
        "name;rows;dim;mode;distinct share (%);row_skew;peak_ratio\na;9;4;Sequence;2,4;2,8;1,5",
        "name;rows;dim;mode;distinct share (%);row_skew;peak_ratio\na;9;4;unpooled;2,4%;2,8x;1,5",
    ],
)
def test_traffic_is_read_as_people_write_it(text, tmp_path):
    (path := tmp_path / "t.csv").write_text(text, encoding="utf-8")
    (table,) = read_tables(path)
    assert (table.mode, table.traffic) == ("sequence", TableTraffic(0.024, 2.8, 1.5))


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        ("2.4,", "'2.4' must be above 0 and at most 1"),
        ("0,", "'0' must be above 0"),
        ("few,", "column 'distinct_share': 'few'"),
        (",0.8", "'0.8' must be the largest over the mean"),
        (",280%", "'280%' must be the largest over the mean"),
    ],
)
def test_bad_traffic_in_a_list_is_named(cells, words, tmp_path):
    (path := tmp_path / "t.csv").write_text(f"name,rows,dim,distinct_share,row_skew\na,9,4,{cells}")
    with pytest.raises(InvalidInputError, match=words):
        read_tables(path)


def test_a_rate_is_in_bits_or_in_bytes_as_it_is_written():
    texts = "8Gib/s", "8Kb/s", "8Gbit/s", "8Gbps", "8GBps"
    assert [parse_rate(text, "") for text in texts] == [2**30, 1000, 10**9, 10**9, 8 * 10**9]
    with pytest.raises(InvalidInputError, match="in bits or in bytes"):
        parse_rate("200gb/s", "")


@pytest.mark.parametrize("title", ["Rows (M)", "Rows x 1000", "Rows in '000", "Unit: M"])
def test_a_unit_is_refused_in_a_title_or_a_last_comment(title, tmp_path):
    table, path = "name,rows,dim\na,40,64\n", tmp_path / "tables.csv"
    for text in (f"{title}\n{table}", f"{table}# {title}\n"):
        path.write_text(text)
        with pytest.raises(InvalidInputError, match="gives a unit"):
            read_tables(path)


def test_a_column_of_ids_is_not_taken_for_text_that_numbers_have_moved_into(tmp_path):
    path = tmp_path / "tables.csv"
    path.write_text("name,rows,dim,pooling,owner_id\nuser,1000000,64,3,17\nitem,50000,32,2,21\n")
    with pytest.warns(PlanningWarning, match="owner_id"):
        assert [table.pooling for table in read_tables(path)] == [(3,), (2,)]
