"""Text and token files: their windows, what is refused, and continuing a prompt."""

import gzip
import os
from pathlib import Path

import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from typer.testing import CliRunner

from deepgames import lab
from deepgames.cli.main import app
from deepgames.lab.config.built_ins import warmup_decay
from deepgames.lab.config.schema import DataConfig
from deepgames.lab.continuing import continued
from deepgames.report import write_report

BOOK = "".join(f"{n} é {n + 1}.\n" for n in range(60))


def text(path, **keys):
    return lab.load_data(**{"path": str(path), "format": "text", "context": 8} | keys)


def joined(data, split):
    """A split's tokens, put together again from its windows."""
    x, y = data.read(np.array(data.rows[split]))
    np.testing.assert_array_equal(x.ravel()[1:], y.ravel()[:-1])
    return [x[0, 0], *y.ravel()]


@pytest.mark.parametrize("name", ["ids.npy", "ids.bin"])
def test_parts_are_contiguous_and_no_window_crosses_a_boundary(name, tmp_path):
    ids = np.arange(1000, dtype="<u2")
    np.save(tmp_path / "ids.npy", ids.astype(">i8"))
    ids.tofile(tmp_path / "ids.bin")
    data = text(tmp_path / name, vocabulary=1000, dtype="uint16", test=0.2, validation=0.25)
    assert joined(data, "train") == list(range(593))  # of 600, in 74 windows
    assert joined(data, "validation") == list(range(600, 793))
    assert joined(data, "test") == list(range(800, 993))


def test_a_folder_is_its_files_in_order_without_hidden_ones(tmp_path):
    raw = BOOK.encode()
    (tmp_path / "b").mkdir()
    (tmp_path / "a.txt").write_bytes(raw[:101])
    (tmp_path / "b/0.txt").write_bytes(b"")
    (tmp_path / "b/1.md").write_bytes(raw[101:103])
    (tmp_path / "c.txt.gz").write_bytes(gzip.compress(raw[103:]))
    (tmp_path / ".DS_Store").write_bytes(b"junk")
    found = joined(text(tmp_path, test=0, validation=0), "train")
    assert bytes(found) == raw[: (len(raw) - 1) // 8 * 8 + 1]


@pytest.mark.parametrize(
    ("raw", "encoding"),
    [
        (BOOK.encode(), None),
        (BOOK.replace("\n", "\r\n").encode("utf-8-sig"), None),
        (BOOK.encode("utf-16"), "utf-16"),
    ],
    ids=["plain", "windows", "utf-16"],
)
def test_characters_do_not_depend_on_how_the_file_was_saved(raw, encoding, tmp_path):
    (tmp_path / "book").write_bytes(raw)
    data = text(tmp_path / "book", tokens="characters", encoding=encoding)
    characters = data.preprocessing["classes"]
    assert characters == list("\n .0123456789é")
    assert BOOK.startswith("".join(characters[number] for number in joined(data, "train")))


def test_one_changed_token_changes_the_fingerprint(tmp_path):
    (tmp_path / "a").write_text(BOOK, "utf-8")
    (tmp_path / "b").write_text(BOOK.replace("31 é", "13 é"), "utf-8")
    assert text(tmp_path / "a").fingerprint != text(tmp_path / "b").fingerprint


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("ids.npy", {"vocabulary": 90}, "ids.npy: token 90 holds 90, but ids run from 0 to 89"),
        ("negative.npy", {"vocabulary": 100}, "token 0 holds -1"),
        ("ids.npy", {}, "data.vocabulary: say how many"),
        ("table.npy", {"vocabulary": 100}, "one axis of integers"),
        ("odd.bin", {"vocabulary": 100}, "data.dtype: say which"),
        ("odd.bin", {"vocabulary": 100, "dtype": "uint16"}, "not a whole number of uint16"),
        ("short.txt", {}, "data.context: .* has 8 tokens, which is too short"),
        ("empty.txt", {}, "has 0 tokens"),
        ("empty.txt", {"tokens": "characters"}, "has 0 tokens"),
        ("latin.txt", {"tokens": "characters"}, "set data.encoding"),
        ("latin.txt", {"encoding": "cp1252"}, "goes with data.tokens=characters"),
        ("latin.txt", {"vocabulary": 100}, "For text, leave out data.vocabulary"),
        ("latin.txt", {"target": "y"}, "data.target does not apply to text"),
        ("absent.txt", {}, "does not exist"),
    ],
)
def test_bad_text_is_refused(name, keys, message, tmp_path, monkeypatch):
    monkeypatch.setattr("deepgames.lab.data.tasks.BLOCK_BYTES", 64)
    np.save(tmp_path / "ids.npy", np.arange(100))
    np.save(tmp_path / "negative.npy", np.arange(100) - 1)
    np.save(tmp_path / "table.npy", np.ones((50, 2), int))
    (tmp_path / "odd.bin").write_bytes(bytes(101))
    (tmp_path / "short.txt").write_text("12345678")
    (tmp_path / "empty.txt").touch()
    (tmp_path / "latin.txt").write_text(BOOK, "cp1252")
    with pytest.raises(lab.BadInput, match=message):
        text(tmp_path / name, **keys)


def test_the_schedule_has_its_shape_at_any_length():
    rates = warmup_decay(1.0, 10, warmup=0.2, decay=0.4)(np.arange(10))
    np.testing.assert_allclose(rates, [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25])
    for steps in (1, 2, 20):
        rates = warmup_decay(1.0, steps)(np.arange(steps))
        assert rates.min() > 0 and rates.max() == 1


def go_on(scores, prompt, tokens="ids", **keys):
    known = {"shape": [4], "outputs": 3, "classes": list("abc"), "reading": {"tokens": tokens}}
    return continued(scores, prompt, known, DataConfig(), keys)["continuation"][0]


def test_a_prompt_goes_on_from_its_last_tokens():
    def add_two_last(window):
        return np.eye(3)[(window + np.pad(window, [(0, 0), (1, 0)])[:, :-1]) % 3]

    assert go_on(add_two_last, [1], length=8, temperature=0) == "1 2 0 2 2 1 0 1"
    assert go_on(add_two_last, "aaaaabb", "characters", length=3, temperature=0) == "cac"


@pytest.mark.skipif(not Path("/dev/fd").is_dir(), reason="it has no path for a pipe")
def test_a_prompt_may_come_through_a_pipe():
    out, into = os.pipe()
    os.write(into, b"2 1")
    os.close(into)
    with open(out):
        assert go_on(np.eye(3).__getitem__, Path(f"/dev/fd/{out}"), length=1, temperature=0) == "1"


def test_tokens_are_drawn_from_the_softmax_at_the_temperature():
    def draw(**keys):
        return go_on(lambda _: np.tile([0.0, 1.0, 3.0], (1, 4, 1)), "0 1", **keys)

    drawn = np.array(draw(length=4000, temperature=2).split(), int)
    np.testing.assert_allclose(np.bincount(drawn) / 4000, softmax([0, 0.5, 1.5]), atol=0.025)
    assert draw(seed=1) == draw(seed=1) != draw(seed=2)


@pytest.mark.parametrize(
    ("prompt", "keys", "message"),
    [
        ("", {}, "it is empty"),
        ("0 3", {}, "token 1 holds 3"),
        ("hello", {}, "trained on token ids"),
        ("abz", {"tokens": "characters"}, "the character 'z'"),
        ("0", {"temperature": -1}, "temperature: "),
        ("0", {"lenght": 5}, "length"),
    ],
)
def test_a_bad_prompt_is_refused(prompt, keys, message):
    with pytest.raises(lab.BadInput, match=message):
        go_on(None, prompt, **keys)


@pytest.mark.slow
def test_the_preset_runs_predicts_certifies_and_reports(tmp_path):
    (tmp_path / "book.txt").write_text("abcde" * 200)
    (tmp_path / "prompt.txt").write_text("abc")
    changes = {
        "data": {"path": str(tmp_path / "book.txt"), "context": 8, "evaluated": 20},
        "model": {"name": "transformer", "width": 8, "depth": 1, "heads": 2},
        "train.rounds": 60,
    }
    run = lab.run("text", changes, out=tmp_path / "run")
    trained = lab.load(run.folder)
    held = np.frombuffer(b"abcde" * 10, np.uint8)[:49].astype(int)
    logits = trained.model.apply(trained.variables, held[:-1].reshape(6, 8)).reshape(48, 256)
    nats = -log_softmax(np.asarray(logits, float), axis=1)[range(48), held[1:]].mean()
    assert run.summary["test_loss"] == pytest.approx(nats, rel=1e-3)
    assert "112 train examples are of a fixed sample of 20" in run.summary["data_notes"][-1]

    assert trained.predict("cd", length=12, temperature=0)["continuation"][0] == "eabcdeabcdea"
    words = ["predict", str(run.folder), str(tmp_path / "prompt.txt"), "length=4", "temperature=0"]
    assert CliRunner().invoke(app, words).stdout == "abcdeab\n"

    certificate = lab.certify(run.folder, {"certify.nash": {}, "certify.linear_maps": []})
    assert certificate["replay_is_identical"]
    assert certificate["train_loss"] == pytest.approx(run.summary["train_loss"])
    assert "a fixed sample of 20 of the 112 training examples" in " ".join(certificate["sentences"])
    assert "fixed sample of 20" in write_report(run.folder).read_text("utf-8")
    found, said = certificate["measures"], " ".join(certificate["sentences"])
    regrets = found["relative_regret"]["layers"]["tokens/embedding"]
    of_tokens_that_came = np.median([regrets["values"][token] for token in b"abcde"])
    assert regrets["median"] == pytest.approx(of_tokens_that_came)
    # A sample cannot show that a row is dead, nor that training has settled.
    rows = found["gates"]["tokens/embedding"]
    assert len(rows["asleep_units"]) == 251 and rows["dead_units"] is None and "dead" not in said
    assert certificate["headline"]["settled"] is not True and len(said.split()) < 350
