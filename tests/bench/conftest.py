import pytest

from tests.bench.serve.mock_server import MockServer


@pytest.fixture
def mock(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with MockServer() as server:
        yield server
