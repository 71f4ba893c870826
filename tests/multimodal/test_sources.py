"""Data URLs work as clients write them. Files and hosts work only as far as they are allowed."""

import base64
import os
from urllib.parse import quote

import pytest

from ebbtide.config.engine import EngineSettings
from ebbtide.config.multimodal import MediaLimits
from ebbtide.multimodal.downloads import Downloads, contents_of
from ebbtide.multimodal.sources import allowed_folder, data_of, read_local
from ebbtide.types.errors import InvalidRequestError, SettingsError
from ebbtide.types.images import BadImageError
from tests.multimodal.hosts import IMAGE, image_host

DATA = bytes(range(256)) + b"\xff"
TEXT = base64.b64encode(DATA).decode()
LIMITS = MediaLimits(2**28, 2**20, 2**21, 30.0, follows_redirects=True)


@pytest.mark.parametrize(
    "url",
    [
        f"data:image/png;base64,{TEXT}",
        f" DATA:application/octet-stream;charset=utf-8;BASE64, {TEXT}\n",
        "data:;base64," + base64.encodebytes(DATA).decode().replace("\n", "\r\n"),
        "data:image/jpg;base64," + base64.urlsafe_b64encode(DATA).decode().rstrip("="),
        "data:image/png;base64," + quote(TEXT, safe=""),
    ],
    ids=["plain", "upper case", "in lines", "for URLs", "percent-encoded"],
)
def test_a_data_url_is_read_as_clients_write_it(url):
    assert data_of(url) == DATA


@pytest.mark.parametrize("url", ["data:image/png", "data:,abc", f"data:;base64,b'{TEXT}'"])
def test_a_wrong_data_url_is_refused(url):
    with pytest.raises(BadImageError, match="base64"):
        data_of(url)


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "media"
    (folder / "sub").mkdir(parents=True)
    (folder / "sub" / "a cat.png").write_bytes(b"cat")
    (tmp_path / "media-private").mkdir()
    (tmp_path / "media-private" / "secret.png").write_bytes(b"secret")
    (folder / "inner.png").symlink_to("sub/a cat.png")
    (folder / "outer.png").symlink_to(tmp_path / "media-private" / "secret.png")
    (folder / "door").symlink_to(tmp_path / "media-private")
    os.mkfifo(folder / "pipe")
    (tmp_path / "alias").symlink_to(folder)
    return folder


def test_a_file_within_the_folder_is_read_by_any_way_there(folder):
    allowed = allowed_folder(str(folder.parent / "alias"))
    for url in (
        f"file://{folder}/sub/a%20cat.png",
        f"FILE://localhost{folder}/sub/../inner.png",
        f"{folder.parent}/alias/sub/a cat.png",
    ):
        assert read_local(url, allowed, 3) == b"cat"


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/../media-private/secret.png", "not within"),
        ("/%2e%2e/media-private/secret.png", "not within"),
        ("/../media-private/missing.png", "not within"),
        ("-private/secret.png", "not within"),
        ("/outer.png", "not within"),
        ("/door/secret.png", "not within"),
        ("/inner.png%00", "not within"),
        ("/pipe", "not a regular file"),
        ("/sub", "is a folder"),
        ("/missing.png", "No such file"),
        ("/inner.png", "the limit is 2"),
    ],
)
def test_nothing_else_is_read(folder, path, cause):
    with pytest.raises(BadImageError, match=cause):
        read_local(f"file://{folder}{path}", folder, 2)


def test_a_link_that_appears_after_the_check_is_not_followed(folder, monkeypatch):
    monkeypatch.setattr(os.path, "realpath", str)
    for name in ("outer.png", "door/secret.png"):
        with pytest.raises(BadImageError, match="cannot be read"):
            read_local(f"{folder}/{name}", folder, 100)


def test_files_are_off_without_the_flag(folder):
    with pytest.raises(BadImageError, match="needs --allowed-local-media-path"):
        read_local(f"file://{folder}/inner.png", allowed_folder(None), 100)
    with pytest.raises(SettingsError, match="not a folder"):
        allowed_folder(str(folder / "missing"))


@pytest.fixture
def host():
    with image_host() as host:
        yield host


def fetch(*urls, domains=("127.0.0.1",), **limits):
    places = {url: f"image {index}" for index, url in enumerate(urls)}
    return contents_of(Downloads(places, domains, LIMITS._replace(**limits)))


def test_an_allowed_host_is_followed_through_its_redirects(host):
    urls = [f"{host.url}/image", f"{host.url}/to/%2Fto%2F%252Fimage"]
    assert fetch(*urls) == dict.fromkeys(urls, IMAGE)


def test_a_host_that_is_not_allowed_gets_no_request_by_any_way(host):
    """The same server under another name stands for the forbidden host."""
    other = f"localhost:{host.server_port}"
    with pytest.raises(InvalidRequestError, match="needs --allowed-media-domains"):
        fetch(f"{host.url}/image", domains=())
    for url in (
        f"http://{other}/image",
        f"http://127.0.0.1@{other}/image",
        f"{host.url}/to/{quote(f'http://{other}/image', safe='')}",
        f"{host.url}/to/{quote(f'//{other}/image', safe='')}",
        f"{host.url}/to/{quote('file://127.0.0.1/image', safe='')}",
    ):
        with pytest.raises(InvalidRequestError, match=r"image 0 leads to .* not among"):
            fetch(url)
    assert all(path.startswith("/to/") for path in host.paths)


@pytest.mark.parametrize(
    ("paths", "limits", "cause"),
    [
        (["/to/%2Fimage"], {"follows_redirects": False}, "VLLM_MEDIA_URL_ALLOW_REDIRECTS"),
        (["/loop"], {}, "more than 10 times"),
        (["/image", "/nothing"], {}, "image 1 .* answered 404"),
        (["/endless"], {}, "the limit is 1,048,576"),
        (["/huge"], {}, "the limit is 1,048,576"),
        (["/image/1", "/image/2"], {"most_request_bytes": len(IMAGE)}, "request's downloads"),
        (["/dripping"], {"download_seconds": 0.2}, "within 0.2 seconds"),
    ],
)
def test_a_download_is_bounded(host, paths, limits, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        fetch(*(host.url + path for path in paths), **limits)


def test_vllms_flags_and_variables_are_read(monkeypatch):
    def images(**keywords):
        return EngineSettings.from_keywords("m", **keywords).multimodal.most_images

    for limit in ({"image": 3}, '{"image": {"count": 3, "width": 512}}', "image=3,video=0"):
        assert images(limit_mm_per_prompt=limit) == 3
    assert (images(), images(language_model_only=True)) == (999, 0)
    for wrong in ({"limit_mm_per_prompt": {"images": 1}}, {"allowed_media_domains": ["*"]}):
        with pytest.raises(SettingsError, match=next(iter(wrong))):
            images(**wrong)
    monkeypatch.setenv("VLLM_MEDIA_URL_ALLOW_REDIRECTS", "0")
    monkeypatch.setenv("VLLM_IMAGE_FETCH_TIMEOUT", "7")
    assert MediaLimits.from_environment()[-2:] == (7, False)
