"""What sets a dependency's minimum. CI runs these on the oldest releases that pyproject.toml allows."""

import pyarrow as pa
import pytest

import npalp_jax as npalp

pytestmark = pytest.mark.core


def test_arrow_string_views_are_read():
    action = pa.array(["on", "off"], pa.string_view())
    log = {"state": [0.0, 1.0], "action": action, "reward": [0, 1], "next_state": [1.0, 2.0]}
    data = npalp.read(pa.table(log | {"terminal": [False, True]}))
    assert [data.notes.action_labels[action] for action in data.action] == ["on", "off"]
