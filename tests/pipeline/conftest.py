import pytest


@pytest.fixture
def every_depth_is_aimed(monkeypatch):
    """Also in a model that runs as one block, so that it can be held to one that is cut."""
    monkeypatch.setattr("quant.rounding.sightings.MAX_DEPTHS", 1000)
