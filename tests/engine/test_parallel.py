"""The reference checkpoints on two ranks."""

import pytest

from tests.support.engine import MODES, assert_shared_agrees
from tests.support.references import SPLITS


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("split", SPLITS)
def test_logits(split, mode):
    name, options = SPLITS[split]
    assert_shared_agrees(name, mode, **options)
