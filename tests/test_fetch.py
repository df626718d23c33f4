import hashlib

import pytest

from testbed.fetch import File, fetch, listed
from tests.support import shared


@pytest.fixture
def published(tmp_path):
    (tmp_path / "original").write_bytes(b"weights")
    digest = hashlib.sha256(b"weights").hexdigest()
    return File("models/m.onnx", tmp_path.as_uri(), "original", digest)


def test_a_file_is_fetched_once(published, tmp_path):
    assert fetch([published], tmp_path) == []
    (tmp_path / "original").unlink()

    assert fetch([published], tmp_path) == []
    assert (tmp_path / published.name).read_bytes() == b"weights"


def test_other_content_is_refused_and_the_rest_still_comes(published, tmp_path):
    changed = File("changed", published.source, published.path, "0" * 64)
    (tmp_path / "changed").write_text("earlier")

    [failure] = fetch([changed, published], tmp_path)

    assert "changed" in failure and "SHA-256" in failure
    assert (tmp_path / "changed").read_text() == "earlier"
    assert (tmp_path / published.name).exists()


def test_the_list_describes_the_files_that_the_tests_read():
    for file in listed():
        assert hashlib.sha256(shared(file.name).read_bytes()).hexdigest() == file.sha256, file
