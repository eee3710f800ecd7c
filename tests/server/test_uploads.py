import io
import re
import stat
import tarfile
import zipfile
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steelyard.server import Refusal, Upload
from steelyard.server.config import UploadLimits
from steelyard.server.records import BadInput, TooLarge
from steelyard.server.uploads import MB, pack, pack_folder, unpack
from tests.support.board import archive

FILES = {"a/one.json": b"1", "b/two é.pt": archive({"inner": b"2"})}
SMALL = UploadLimits(upload_mb=1, unpacked_mb=2, files=20)


def tar(files, mode="w:gz", **fields):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode=mode) as packed:
        for name, content in files.items():
            header = tarfile.TarInfo(name)
            for field, value in {"size": len(content), **fields}.items():
                setattr(header, field, value)
            packed.addfile(header, io.BytesIO(content))
    return data.getvalue()


def packed(uploads, form="files"):
    target = io.BytesIO()
    parts = [Upload(name, io.BytesIO(content)) for name, content in uploads.items()]
    return pack(parts, target, form, SMALL), target.getvalue()


def under(prefix):
    return {prefix + name: content for name, content in FILES.items()}


@pytest.mark.parametrize(
    "uploads",
    [
        under("chosen/"),
        {"x.ZIP": archive(FILES)},
        {"x.zip": archive(under("mine/") | {"mine/": b"", "__MACOSX/mine/._a": b"x"})},
        {"x.zip": archive(under("m/") | {"m/.DS_Store": b"x", "m/a/Thumbs.db": b"x"})},
        {"x.zip": archive({name.replace("/", "\\"): data for name, data in FILES.items()})},
        {"x.tar": tar(under("./"), "w")},
        {"x.tar.gz": tar(under("mine/"))},
        {"x.tar.xz": tar(FILES, "w:xz")},
    ],
)
def test_however_files_are_sent_they_are_the_same_content(uploads, tmp_path):
    digest, data = packed(uploads)
    folder, found = unpack(data, tmp_path / "out", "files")
    assert digest == found == packed(FILES)[0]
    files = (path for path in folder.rglob("*") if path.is_file())
    assert {str(path.relative_to(folder)): path.read_bytes() for path in files} == FILES


def test_a_folder_is_sent_as_its_archive_would_be(tmp_path):
    folder, _ = unpack(archive(under("mine/")), tmp_path / "out")
    pack_folder(folder, data := io.BytesIO())
    assert packed({"x.zip": data.getvalue()})[0] == packed(FILES)[0]


def test_a_lone_cell_keeps_its_name_and_a_folder_of_responses_does_not():
    one, other = {"ioi_gpt2/c.json": b"1"}, {"mcqa_gpt2/c.json": b"1"}
    assert packed(one)[0] != packed(other)[0]
    assert packed(one, "responses")[0] == packed({"c.json": b"1"}, "responses")[0]


@pytest.mark.parametrize("name", ["../x", "a/../../x", "/tmp/x", "..\\x", "C:\\x", "\\\\host\\x"])
def test_a_path_that_escapes_is_refused(name):
    for uploads in ({name: b"1"}, {"x.zip": archive({name: b"1"})}, {"x.tgz": tar({name: b"1"})}):
        with pytest.raises(BadInput, match="leads out"):
            packed(uploads)


def test_links_and_devices_are_refused():
    link = zipfile.ZipInfo("link")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    kinds = (tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE, tarfile.CHRTYPE)
    tars = ({"x.tgz": tar({"link": b""}, type=kind, linkname="a")} for kind in kinds)
    for uploads in ({"x.zip": archive({link: b"a"})}, *tars):
        with pytest.raises(BadInput, match="a link or a device"):
            packed(uploads)


@pytest.mark.parametrize(
    ("uploads", "message"),
    [
        ({"a": bytes(MB // 2), "b": bytes(MB // 2 + 1)}, "limit of 1 MB"),
        ({"x.zip": archive({"a": bytes(MB), "b": bytes(MB + 1)})}, "Unpacked.*2 MB"),
        ({"x.tgz": tar({".hidden": bytes(3 * MB)})}, "Unpacked.*2 MB"),
        ({"x.zip": archive({f"{n}": b"" for n in range(21)})}, "20 files"),
        ({"x.tgz": tar({f"{n}": b"" for n in range(21)}, type=tarfile.DIRTYPE)}, "20 files"),
    ],
)
def test_the_limits(uploads, message):
    with pytest.raises(TooLarge, match=message):
        packed(uploads)


def test_a_zip_that_understates_its_size_is_refused():
    honest = archive({"a": bytes(3 * MB)})
    with pytest.raises(BadInput, match="damaged"):
        packed({"x.zip": honest.replace((3 * MB).to_bytes(4, "little"), (9).to_bytes(4, "little"))})


@pytest.mark.parametrize(
    ("uploads", "message"),
    [
        ({"x.zip": archive({})}, "no files"),
        ({"x.zip": b"text"}, "damaged"),
        ({"x.tgz": tar(FILES)[:-30]}, "damaged"),
        ({"x.tgz": tar(FILES)[:-8] + bytes(8)}, "damaged"),
        ({"x.tar": tar(FILES, "w")[:1024]}, "damaged"),
        ({"x.tgz": tar({"a": b"1"}, pax_headers={"comment": "x" * 2 * MB})}, "damaged"),
        ({"x.rar": b"Rar!"}, "zip or tar"),
        ({"a": b"1", "./a": b"2"}, "twice"),
        ({"a": b"1", "a/b": b"2"}, "as a file and as a folder"),
        ({"a\x1b[2J": b"1"}, "plain text"),
        ({"a" * 256: b"1"}, "too long"),
    ],
)
def test_what_cannot_be_unpacked_is_explained(uploads, message):
    with pytest.raises(BadInput, match=message):
        packed(uploads)


def test_one_refusal_lists_every_fault():
    files = {"../up": b"1", "/root": b"1", "a": b"1", "./a": b"2", "a/b": b"3", "bad": b"x" * 99}
    whole = archive(files)
    damaged = whole.replace(zlib.crc32(files["bad"]).to_bytes(4, "little"), bytes(4))
    links = tar({"one": b"", "two": b""}, type=tarfile.SYMTYPE, linkname="a")
    with pytest.raises(BadInput, match="has 8 problems") as refusal:
        packed({"x.zip": damaged, "y.rar": b"Rar!", "z.tgz": links})
    named = [re.search("'(.*?)'", line)[1] for line in str(refusal.value).splitlines()[1:]]
    assert named == ["../up", "/root", "./a", "bad", "y.rar", "one", "two", "a"]


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(["x.zip", "x.tar", "x.tgz"]), st.integers(0, 1500), st.binary(max_size=8))
def test_damage_ends_in_a_refusal_or_in_a_zip_that_matches_its_digest(
    tmp_path_factory, name, at, noise
):
    data = {"x.zip": archive(FILES), "x.tar": tar(FILES, "w"), "x.tgz": tar(FILES)}[name]
    at %= len(data)
    try:
        digest, repacked = packed({name: data[:at] + noise + data[at + len(noise) :]})
    except Refusal:
        return
    assert unpack(repacked, tmp_path_factory.mktemp("damage") / "out", "files")[1] == digest
