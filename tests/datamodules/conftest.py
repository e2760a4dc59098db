import pytest


@pytest.fixture(autouse=True)
def offline_with_own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LITFLOCK_OFFLINE", "1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))


@pytest.fixture
def loopback_downloads(monkeypatch):
    """For tests that point a data set's mirrors at a server of their own."""
    monkeypatch.delenv("LITFLOCK_OFFLINE")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
