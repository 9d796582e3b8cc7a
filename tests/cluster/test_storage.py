import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from cluster.listing import MISSING, list_files
from cluster.storage import Span, Storage, read_all, unique_name


@pytest.fixture(params=["local", "memory"])
def storage(request, tmp_path):
    return Storage(str(tmp_path) if request.param == "local" else f"memory://{unique_name()}")


def names(pattern):
    return [file.name for file in list_files(pattern)]


def test_every_racer_adopts_the_one_record_that_won(tmp_path):
    storage = Storage(str(tmp_path))
    with ThreadPoolExecutor(8) as threads:
        seen = set(threads.map(lambda n: storage.create("a/done.json", b"%d" % n), range(32)))
    assert seen == {storage.read("a/done.json")}
    assert list(storage.sizes("a")) == ["a/done.json"]


def test_a_write_that_is_cut_short_leaves_nothing(storage):
    def write_half():
        with storage.writing("a/shard.tar") as draft:
            draft.file.write(b"half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert storage.sizes("a") == {}


def test_missing_and_shortened_files_count_as_damaged(storage):
    whole, cut, gone = (storage.write(f"a/{name}", b"12345") for name in "xyz")
    storage.write(cut.path, b"12")
    storage.remove(gone.path)
    assert storage.damaged([whole, cut, gone]) == [cut, gone]


def test_spans_come_back_in_order(storage):
    storage.write("f", bytes(range(200)))
    spans = [Span(storage.url("f"), offset, 2) for offset in range(198, -1, -1)]
    assert [data[0] for data in read_all(spans)] == list(range(198, -1, -1))


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("", ["00.tar", "01.tar", "02.tar", "cat/1.jpg", "dog/2.jpg"]),
        ("/01.tar", ["01.tar"]),
        ("/{00..01}.tar", ["00.tar", "01.tar"]),
        ("/*/*.jpg", ["cat/1.jpg", "dog/2.jpg"]),
        ("/{cat,dog}", ["cat/1.jpg", "dog/2.jpg"]),
    ],
)
def test_patterns(storage, pattern, expected):
    for name in ("00.tar", "01.tar", "02.tar", "cat/1.jpg", "dog/2.jpg", ".git/x", "cat/.DS_Store"):
        storage.write(name, b"x")
    assert names(storage.root + pattern) == expected


def test_a_gap_in_a_brace_range_is_an_error(storage):
    storage.write("00.tar", b"x")
    with pytest.raises(FileNotFoundError, match=r"01\.tar"):
        names(storage.root + "/{00..01}.tar")


def test_a_name_that_exists_is_not_a_pattern(tmp_path):
    Storage(str(tmp_path)).write("a [1]/{b}.jpg", b"x")
    assert names(f"{tmp_path}/a [1]") == names(f"{tmp_path}/a [1]/{{b}}.jpg") == ["{b}.jpg"]


def test_links_are_followed_but_not_in_circles(tmp_path):
    Storage(str(tmp_path)).write("real/1.jpg", b"x")
    os.symlink(tmp_path, tmp_path / "real/loop")
    os.symlink(tmp_path / "real", tmp_path / "linked")
    os.symlink(tmp_path / "nowhere", tmp_path / "broken.jpg")
    found = {file.name: file.size for file in list_files(str(tmp_path))}
    assert found == {"broken.jpg": MISSING, "linked/1.jpg": 1, "real/1.jpg": 1}
