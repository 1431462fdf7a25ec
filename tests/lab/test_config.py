from pathlib import Path

import numpy as np
import pytest

from deepgames.lab import BadInput
from deepgames.lab.config.catalogue import Catalogue
from deepgames.lab.config.loading import load_config, parse_overrides
from deepgames.lab.store.folder import write_config

TEXT = "network:\n  - {dense: outputs}\nplayer: {name: ogd, learning_rate: 1e-3}\n"


def load(source, *overrides):
    return load_config(source, parse_overrides(overrides), Catalogue())


@pytest.fixture
def file(tmp_path):
    (tmp_path / "config.yaml").write_text(TEXT)
    return tmp_path / "config.yaml"


def test_1e_minus_3_is_a_number(file):
    assert load(file).player.arguments == {"learning_rate": 0.001}
    assert load(file, "player.learning_rate=2e-3").player.arguments == {"learning_rate": 0.002}


@pytest.mark.parametrize("text", ["010", "1:30", "1:30.5", "2024-01-02"])
def test_no_number_is_read_in_another_base(text, file):
    assert load(file, f"player.note={text}").player.arguments["note"] == text
    with pytest.raises(BadInput, match=f"train.epochs: .*{text}"):
        load(file, f"train.epochs={text}")


def test_a_file_saved_on_windows_reads_the_same(file):
    expected = load(file)
    file.write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load(file) == expected


def test_overrides_reach_into_sections_and_lists():
    config = load("digits", "network.1.dense=7", "train.epochs=2", "within=null")
    assert [layer.dense for layer in config.network] == [32, 7, "outputs"]
    assert (config.train.epochs, config.train.batch_size, config.within) == (2, 1, None)


def test_a_new_player_keeps_only_the_arguments_that_it_takes():
    player = load("digits", "player.b1=0.5", "player.name=optax.adam").player
    assert (player.name, player.arguments) == ("optax.adam", {"learning_rate": 0.6, "b1": 0.5})


def test_the_data_stay_digits_when_only_their_split_is_set(file):
    assert load(file, "data.validation=0.2").data.name == "digits"


def test_a_config_cannot_read_the_environment(file):
    file.write_text(TEXT + "data: {name: mnist, path: '${oc.env:HOME}'}\n")
    assert load(file).data.path == "${oc.env:HOME}"


@pytest.mark.parametrize("name", ["mnist-rm", "mnist-adam"])
def test_the_mnist_presets_differ_only_in_how_they_play(name):
    config = load(name)
    assert [layer.dense for layer in config.network] == [256, 256, "outputs"]
    assert (config.data.name, config.train.batch_size, config.train.epochs) == ("mnist", 100, 5)
    assert config.player.whole == (name == "mnist-adam")


def test_an_override_of_epochs_wins_over_the_configs_rounds():
    assert load("bandit-digits").train.rounds == 10000
    assert load("bandit-digits", "train.epochs=1").train.rounds is None
    assert load("bandit-digits", "train.epochs=1", "train.rounds=5").train.rounds == 5


@pytest.mark.parametrize("name", ["No", "on", "01", "1.10", "1e3", "1_0", "12:30", "null", "~"])
def test_a_name_is_text_as_typed(name, file):
    for key in ("ignore", "categorical", "numeric", "missing", "literal"):
        assert getattr(load(file, f"data.{key}=[{name}]").data, key) == [name]
    assert load(file, f"data={{ignore: [{name}, -1]}}").data.ignore == [name, -1]
    file.write_text(TEXT + f"data:\n  path: 2024\n  ignore:\n  - {name}\n")
    assert (load(file).data.path, load(file).data.ignore) == ("2024", [name])


@pytest.mark.parametrize("text", ["-", "?", "*", "a: b", "#N/A", "${x", "No"])
def test_one_mark_needs_no_quotes(text, file):
    assert load(file, f"data.missing={text}").data.missing == [text]


def test_a_sweep_can_name_a_column_that_has_a_comma():
    words = ['data.target="size, cm",No', 'data.ignore=["a,b"],[No,2]']
    assert parse_overrides(words, grid=True) == {
        "data.target": ["size, cm", "No"],
        "data.ignore": [["a,b"], ["No", 2]],
    }


def test_merge_keys_and_aliases_are_expanded(file):
    file.write_text("network: [&a {dense: 4, bias: no}, {<<: *a, dense: 2}]\nplayer: ogd")
    assert [(layer.dense, layer.bias) for layer in load(file).network] == [(4, False), (2, False)]


@pytest.mark.parametrize("name", ["${x", "???", "1e3", "No", "null", "5", "2024-01-01", "\x1b é\n"])
def test_a_saved_config_reads_back(name, file):
    changes = {"data.target": name, "data.missing": [name, -999, 0.5, 1e-7], "player.note": name}
    changes |= {"player.file": Path("2024"), "player.weights": {0: np.float32(0.5), "no": [None]}}
    config = load_config(file, changes, Catalogue())
    write_config(file.parent, config)
    assert load(file) == config
