import pytest

from agents_sync import Runtime


@pytest.fixture
def runtime():
    with Runtime("memory://") as runtime:
        yield runtime
