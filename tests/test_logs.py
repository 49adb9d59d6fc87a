import h5py
import numpy as np
import pytest

import npalp_jax as npalp
from tests.problems import write_columns

STEPS = {
    "observations": [[0.0], [1.0], [50.0], [51.0]],
    "actions": [0, 2, 3, 0],
    "rewards": [1.0, 2.0, 3.0, 4.0],
    "terminals": [0, 0, 0, 1],
    "timeouts": [0, 1, 0, 0],
}


@pytest.mark.parametrize(
    "columns",
    [
        STEPS,
        {name.upper(): np.reshape(column, (4, 1)) for name, column in STEPS.items()},
        STEPS | {"timeouts": [False, True, False, True]},
        STEPS | {"timeouts": None, "terminals": [0, 0, 1, 1], "episode_terminals": [0, 1, 0, 1]},
        STEPS | {"timeouts": None, "episode": [7, 7, 3, 3]},
        STEPS | {"terminals": None, "dones": [0, 1, 0, 1]},
    ],
    ids=["D4RL", "upper case columns", "both flags", "d3rlpy", "episode ids", "done"],
)
def test_rows_pair_inside_episodes(tmp_path, columns):
    data = npalp.read(write_columns(tmp_path / "log.h5", columns))
    assert data.state.ravel().tolist() == [0, 50, 51]
    assert data.next_state.ravel().tolist()[:2] == [1, 51]
    assert data.action.ravel().tolist() == [0, 3, 0]
    assert data.reward.tolist() == [1, 3, 4]
    assert data.terminal.tolist() == [False, False, True]
    assert data.episode.tolist() == [0, 1, 1]
    assert data.notes.dropped_rows == 1


def test_a_time_limit_with_a_next_state_is_an_ordinary_transition(tmp_path):
    following = [[1.0], [2.0], [51.0], [np.nan]]
    data = npalp.read(write_columns(tmp_path / "log.h5", STEPS | {"next_observations": following}))
    np.testing.assert_array_equal(data.next_state, following)
    assert data.terminal.tolist() == [False, False, False, True]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"rewards": None}, "no data set named 'rewards'"),
        ({"rewards": [1.0, 2.0]}, r"'rewards' has shape \(2,\)"),
        ({"rewards": [1, 2, np.nan, 4]}, "reward is nan in row 2"),
        ({"observations": [[0], [np.nan], [1], [2]]}, "state is nan in row 1, column 0"),
        ({"terminals": [0, 0, 2, 1]}, "terminals must be true or false.*row 2"),
        ({"actions": ["a", "b", "c", "d"]}, "array of numbers"),
        ({"Reward": [1, 2, 3, 4]}, "could both be"),
        ({"timeouts": [1] * 4, "terminals": [0] * 4}, "no row has a successor"),
        ({"rewards": h5py.ExternalLink("other.h5", "rewards")}, "stored in the file itself"),
    ],
)
def test_a_bad_log_names_the_file_and_the_cause(tmp_path, columns, message):
    with pytest.raises(npalp.InputError, match=f"log.h5: .*{message}"):
        npalp.read(write_columns(tmp_path / "log.h5", STEPS | columns))


def test_a_cut_off_file_is_refused(tmp_path):
    path = write_columns(tmp_path / "log.h5", STEPS)
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(npalp.InputError, match="damaged"):
        npalp.read(path)


@pytest.mark.parametrize("shape", [(10**10, 1), (4, 10**10)])
def test_a_log_past_the_limit_is_refused_unread(tmp_path, shape):
    path = write_columns(tmp_path / "log.h5", STEPS | {"observations": None})
    with h5py.File(path, "a") as file:
        file.create_dataset("observations", shape, "f4", chunks=True)
    with pytest.raises(npalp.InputError, match="over the limit"):
        npalp.read(path)


@pytest.mark.parametrize(("name", "rows", "terminals"), [("pendulum", 99_000, 0), ("cartpole", 99_998, 4511)])
def test_real_logs(outside_data, name, rows, terminals):
    data = npalp.read(outside_data / "logs" / f"d3rlpy_{name}_random.h5")
    assert (len(data.reward), data.terminal.sum()) == (rows, terminals)
