"""Tests that an old version of another library cannot pass."""

from importlib.metadata import version

import pytest
from packaging.version import Version

needs_sound_exporter = pytest.mark.skipif(
    Version(version("torch")) < Version("2.7"), reason="torch 2.6's own ONNX exporter fails on this model"
)
needs_sliced_falcon = pytest.mark.skipif(
    Version(version("transformers")) < Version("5.27"), reason="this Falcon picks heads by a list, which stops a scale"
)
needs_current_matcher = pytest.mark.skipif(
    Version(version("transformers")) < Version("5.27"), reason="we replay the skip-list matcher of transformers 5.27"
)
needs_current_loader = pytest.mark.skipif(
    Version(version("transformers")) < Version("5.27"), reason="we write compressed-tensors for transformers 5.27"
)
needs_plain_shared_keys = pytest.mark.skipif(
    Version(version("transformers")) < Version("5.27"), reason="this Gemma 4 is run as one block, with a warning"
)
