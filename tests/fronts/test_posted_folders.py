"""Build folders as `POST /v1/images` takes them. tests/images builds one."""

import io
import os
import subprocess
import tarfile

import pytest

from envfleet import LimitExceeded, SpecError, image_keys
from envfleet.balancer.frontends.posted_folders import repack
from support import write_files

DOCKERFILE = ("Dockerfile", tarfile.REGTYPE, "")


def key_of(data):
    return repack(io.BytesIO(data), io.BytesIO())


def tar_of(*members):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as tar:
        for name, kind, target in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, target
            tar.addfile(member)
    return data.getvalue()


@pytest.fixture
def folder(tmp_path):
    write_files(tmp_path, {"Dockerfile": "FROM scratch\n", "a/b/é": "1" * 5000, "a.b": "", "n" * 200: "long"})
    (tmp_path / "empty").mkdir(mode=0o700)
    (tmp_path / "a.b").chmod(0o4755)
    (tmp_path / "link").symlink_to("/etc/passwd")
    (tmp_path / "twin").hardlink_to(tmp_path / "a/b/é")
    os.mkfifo(tmp_path / "pipe")
    return tmp_path


@pytest.mark.parametrize("form", ["gnu", "pax"])
def test_a_tar_file_has_the_key_of_its_folder(folder, form):
    tar = subprocess.check_output(["tar", "-C", folder, "-c", "--format", form, "."])
    assert key_of(tar) == image_keys.of_folder(folder)


def test_folders_that_are_not_listed_are_added():
    repack(io.BytesIO(tar_of(("a//b/./c", tarfile.REGTYPE, ""), DOCKERFILE)), packed := io.BytesIO())
    packed.seek(0)
    with tarfile.open(fileobj=packed) as tar:
        assert tar.getnames() == ["a", "a/b", "a/b/c", "Dockerfile"]


@pytest.mark.parametrize(
    ("members", "said"),
    [
        ([("folder/Dockerfile", tarfile.REGTYPE, "")], "no Dockerfile at its top"),
        ([DOCKERFILE, ("../a", tarfile.REGTYPE, "")], "not a path inside"),
        ([DOCKERFILE, ("/a", tarfile.REGTYPE, "")], "not a path inside"),
        ([DOCKERFILE, ("link", tarfile.SYMTYPE, "/tmp"), ("link/a", tarfile.REGTYPE, "")], "under a file or a link"),
        ([DOCKERFILE, ("a", tarfile.LNKTYPE, "/etc/passwd")], "hard link to nothing"),
        ([DOCKERFILE, DOCKERFILE], "twice"),
    ],
)
def test_what_no_build_folder_holds_is_refused(members, said):
    with pytest.raises(SpecError, match=said):
        key_of(tar_of(*members))


def test_a_body_that_is_cut_short_or_is_no_tar_file_is_refused(folder):
    plain, compressed = (subprocess.check_output(["tar", "-C", folder, f, "Dockerfile", "a"]) for f in ("-c", "-cz"))
    for body in (b"", b"text", plain[:4000], compressed):
        with pytest.raises(SpecError, match="not a whole tar file"):
            key_of(body)


def test_a_size_over_the_limit_is_refused_before_it_is_read():
    member = tarfile.TarInfo("Dockerfile")
    member.size = image_keys.MAX_FOLDER_SIZE + 1
    with pytest.raises(LimitExceeded):
        key_of(member.tobuf())
