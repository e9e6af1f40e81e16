import pytest

from scripts.local_model import LARGE, SMALL, DownloadRefused, local_model
from scripts.smolvlm import VISION


def serve(model):
    try:
        with local_model(model) as served:
            yield served
    except DownloadRefused as error:
        pytest.skip(f"NOT TESTED ON A REAL MODEL. {error}")


@pytest.fixture(scope="module")
def small_model():
    yield from serve(SMALL)


@pytest.fixture(scope="module")
def large_model():
    yield from serve(LARGE)


@pytest.fixture(scope="module")
def vision_model():
    yield from serve(VISION)
