import os
from pathlib import Path

import pytest

from ebbtide.io.output_files import sources_of, writing


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode_of(path):
    return path.stat().st_mode & 0o777


@pytest.mark.parametrize("append", [False, True])
@pytest.mark.parametrize(
    ("source", "earlier", "expected"),
    [
        (0o644, None, 0o644),
        (0o640, None, 0o640),
        (0o400, None, 0o600),
        (0o600, 0o644, 0o600),
        (0o644, 0o600, 0o600),
    ],
)
def test_an_output_is_no_wider_than_its_source_or_than_it_was(
    tmp_path, source, earlier, expected, append
):
    (tmp_path / "in").touch(source)
    if earlier:
        (tmp_path / "out").touch(earlier)
    with writing(tmp_path / "out", sources_of([tmp_path / "in"]), append) as file:
        assert os.fstat(file.fileno()).st_mode & 0o777 == expected
    assert mode_of(tmp_path / "out") == expected


def test_a_source_that_another_group_may_read_opens_nothing_to_ours(tmp_path):
    source = os.stat_result((0o100640, 0, 0, 1, 0, os.getegid() + 1, 0, 0, 0, 0))
    with writing(tmp_path / "out", [source]):
        pass
    assert mode_of(tmp_path / "out") == 0o600


def test_a_file_is_replaced_whole_or_not_at_all_and_a_link_to_it_stays(tmp_path):
    def write_half():
        with writing(link, ()) as file:
            file.write(b"half")
            file.flush()
            raise KeyboardInterrupt

    link, path = tmp_path / "link", tmp_path / "out"
    path.write_text("earlier")
    link.symlink_to(path)
    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert (path.read_text(), sorted(tmp_path.iterdir())) == ("earlier", [link, path])
    with writing(link, ()) as file:
        file.write(b"later")
    assert (path.read_text(), link.is_symlink()) == ("later", True)


def test_a_pipe_is_written_in_place():
    read_end, write_end = os.pipe()
    with open(read_end, "rb") as reader:
        with open(write_end, "wb"), writing(Path(f"/dev/fd/{write_end}"), ()) as file:
            file.write(b"result")
        assert reader.read() == b"result"
