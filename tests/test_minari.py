import shutil

import gymnasium
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import npalp_jax as npalp
from npalp_jax.domains import collect_gymnasium

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")
STORAGES = ["hdf5", "arrow", "parquet"]


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


@pytest.mark.parametrize("storage", STORAGES)
def test_collected_episodes_read_back_equal(tmp_path, storage):
    env = minari.DataCollector(gymnasium.make("CartPole-v1", max_episode_steps=18), data_format=storage)
    expected = collect_gymnasium(env, 12)  # episode_10 must follow episode_9
    env.create_dataset("pole-v0")
    data = npalp.read(tmp_path / "pole-v0")
    assert 0 < data.terminal.sum() < 12
    for name in ("state", "action", "reward", "next_state", "terminal"):
        np.testing.assert_array_equal(getattr(data, name), getattr(expected, name), strict=True)
    assert (data.episode.tolist(), data.notes) == (expected.episode.tolist(), expected.notes)


@pytest.mark.parametrize("storage", STORAGES)
def test_nested_observations_keep_the_order_of_their_space(tmp_path, storage):
    grid = np.arange(12, dtype=np.float32).reshape(3, 2, 2)
    episode = EpisodeBuffer(
        observations={"a": (np.array([1, 2, 3]), -grid[:, 0]), "z": grid},
        actions=grid[:2],
        rewards=[0.5, 1.5],
        terminations=[False, True],
        truncations=[False, True],
    )
    box = spaces.Box(-99, 99, (2, 2))
    space = spaces.Dict([("z", box), ("a", spaces.Tuple([spaces.Discrete(4), spaces.Box(-99, 99, (2,))]))])
    minari.create_dataset_from_buffers(
        "nested-v0", [episode, episode], observation_space=space, action_space=box, data_format=storage
    )
    data = npalp.read(folder := tmp_path / "nested-v0" / "data")
    states = np.c_[grid.reshape(3, 4), [1, 2, 3], -grid[:, 0]]
    np.testing.assert_array_equal(data.state, states[[0, 1, 0, 1]])
    np.testing.assert_array_equal(data.next_state, states[[1, 2, 1, 2]])
    np.testing.assert_array_equal(data.action, grid[[0, 1, 0, 1]], strict=True)
    assert (data.reward.tolist(), data.terminal.tolist()) == ([0.5, 1.5] * 2, [False, True] * 2)
    assert data.notes.state_names[3:6] == ("observations.z[3]", "observations.a.0", "observations.a.1[0]")
    if storage == "hdf5":
        assert npalp.read(folder / "main_data.hdf5").notes == data.notes
    else:
        shutil.rmtree(folder / "1")
        with pytest.raises(npalp.InputError, match="counts 2 episodes, but 1"):
            npalp.read(folder)


def saved_episode(tmp_path, storage, observations, actions, observation_space, action_space, **options):
    steps = {"rewards": [0.5, 1.5], "terminations": [False, True], "truncations": [False, False]}
    minari.create_dataset_from_buffers(
        "made-v0",
        [EpisodeBuffer(observations=observations, actions=actions, **steps)],
        observation_space=observation_space,
        action_space=action_space,
        data_format=storage,
        **options,
    )
    return tmp_path / "made-v0"


@pytest.mark.parametrize("storage", STORAGES[:2])
@pytest.mark.parametrize("keys", [("row", "col"), ("x2", "x1"), ("remaining_time", "next_piece", "id")])
def test_every_key_of_a_space_is_believed(tmp_path, storage, keys):
    state, action = np.arange(3 * len(keys)).reshape(3, -1), np.array([[1, 2], [3, 4]])

    def space(names):
        return spaces.Dict([(name, spaces.Discrete(9)) for name in names])

    moves = "hold_time", "force"
    observations, actions = dict(zip(keys, state.T, strict=True)), dict(zip(moves, action.T, strict=True))
    data = npalp.read(saved_episode(tmp_path, storage, observations, actions, space(keys), space(moves)))
    assert (data.state.tolist(), data.next_state.tolist()) == (state[:2].tolist(), state[1:].tolist())
    assert data.action.tolist() == action.tolist()


@pytest.mark.parametrize("storage", STORAGES[:2])
def test_a_raw_grid_is_no_jpeg(tmp_path, storage):
    grids = np.random.default_rng(0).integers(4, size=(3, 32, 32), dtype=np.uint8)
    space = spaces.Box(0, 3, (32, 32), np.uint8)
    data = npalp.read(saved_episode(tmp_path, storage, grids, np.array([0, 1]), space, spaces.Discrete(2)))
    np.testing.assert_array_equal(data.next_state, grids[1:])
