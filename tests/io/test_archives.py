import gzip
import zipfile

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import jaxsel

TABLE = pd.DataFrame({"x": [1.5, 2.5, 4.0], "y": [2.25, 3.0, 5.0]})


def write_archive(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize("name", ["t.csv.gz", "t.csv.bz2", "t.csv.xz", "t.csv.zip", "t.zip", "T.CSV.GZ"])
def test_compressed_text_is_read(tmp_path, name):
    TABLE.to_csv(tmp_path / name, index=False, sep=";", decimal=",")
    assert_frame_equal(jaxsel.read(tmp_path / name), TABLE)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:20])
    with pytest.raises(jaxsel.InputError, match=f"Cannot read .*{name}"):
        jaxsel.read(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("t.dta", lambda path: TABLE.to_stata(path, write_index=False)),
        ("t.xlsx", lambda path: TABLE.to_excel(path, index=False)),
        ("t.parquet", TABLE.to_parquet),
    ],
)
def test_archive_documentation_is_ignored(tmp_path, name, write):
    write(tmp_path / name)
    content = (tmp_path / name).read_bytes()
    members = {f"data/{name}": content, "README.txt": "Notes", "codebook.pdf": "", f"__MACOSX/data/._{name}": ""}
    assert_frame_equal(jaxsel.read(write_archive(tmp_path / "t.zip", members)), TABLE)
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(content))
    assert_frame_equal(jaxsel.read(tmp_path / f"{name}.gz"), TABLE)


def test_archive_of_several_tables_needs_a_name(tmp_path):
    path = write_archive(tmp_path / "t.zip", {"a.csv": "u\n1\n", "data/b.csv": TABLE.to_csv(index=False)})
    with pytest.raises(jaxsel.InputError, match=r"'a\.csv', 'data/b\.csv'.*--sheet"):
        jaxsel.read(path)
    assert_frame_equal(jaxsel.read(path, sheet="b.csv"), TABLE)
