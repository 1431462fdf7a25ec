"""Nothing is written outside a folder, or by halves; and failures are one plain message."""

import errno
import os
import shutil
import tempfile
from pathlib import Path

import jax
import pandas as pd
import pytest
import typer

from deepgames import lab
from deepgames.cli.failures import plain_errors
from deepgames.lab.config.bad_input import blame
from deepgames.lab.config.catalogue import Catalogue
from deepgames.lab.predicting import write_predictions
from deepgames.lab.store.folder import write_whole
from deepgames.report import write_report

SENT = Path(__file__).parents[1] / "fixtures" / "release-0.2" / "sleeping"
COMMANDS = [write_report, lab.certify, lambda folder: lab.resume(folder, {"train.rounds": 9})]


@pytest.fixture
def sent(tmp_path):
    return shutil.copytree(SENT, tmp_path / "sent")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["metrics.csv", ".lock", "checkpoints", "history", "figures"])
@pytest.mark.parametrize("command", COMMANDS)
def test_a_link_out_of_a_folder_is_refused_by_name(command, name, sent, tmp_path):
    (mine := tmp_path / "mine").mkdir()
    if (sent / name).exists():
        (sent / name).rename(mine / name)
    (sent / name).symlink_to(mine / name)
    before = contents(mine)
    with pytest.raises(lab.BadInput, match=f"{name} is a link to"):
        command(sent)
    assert contents(mine) == before


def test_a_link_is_replaced_and_not_written_through(tmp_path):
    (tmp_path / "mine").write_text("mine")
    (tmp_path / "link").symlink_to("mine")
    write_whole(tmp_path / "link", "new")
    assert contents(tmp_path) == {tmp_path / "mine": b"mine", tmp_path / "link": b"new"}


@pytest.mark.slow
def test_resuming_a_copy_made_of_hard_links_leaves_the_original(sent, tmp_path):
    before = contents(sent)
    lab.resume(shutil.copytree(sent, tmp_path / "copy", copy_function=os.link), {"train.rounds": 9})
    assert contents(sent) == before


@pytest.mark.parametrize("command", COMMANDS)
def test_a_read_only_folder_is_refused_before_any_work(command, sent, monkeypatch):
    def refuse(*_, **__):  # permissions do not bind root, who may be running this
        raise PermissionError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    monkeypatch.setattr(jax, "jit", None)
    with pytest.raises(lab.BadInput, match="cannot be written in.*Read-only"):
        command(sent)


def test_a_full_disk_leaves_no_part_of_a_file_so_that_a_retry_works(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    table, out = pd.DataFrame({"prediction": [1]}), tmp_path / "out.csv"
    with monkeypatch.context() as patch, pytest.raises(OSError, match="out.csv: No space"):
        patch.setattr(os, "fsync", full)
        write_predictions(table, out)
    assert not contents(tmp_path)
    write_predictions(table, out)
    with pytest.raises(lab.BadInput, match="must be a new file"):
        write_predictions(table.assign(prediction=2), out)
    assert out.read_text().split() == ["prediction", "1"]


@pytest.mark.parametrize(
    ("failing", "said", "status"),
    [
        (lambda: bytearray(2**62), "out of memory", 1),
        (blame("player", Exception)(lambda: bytearray(2**62)), "out of memory", 1),
        (lambda: jax.numpy.zeros(2**50).block_until_ready(), "out of memory", 1),
        (lambda: {}["rate"], "test_writing.py, line", 2),  # as a plugin might, at any time
    ],
)
def test_a_failure_from_outside_is_one_line(failing, said, status, capsys):
    with pytest.raises(typer.Exit) as ended, plain_errors():
        failing()
    (line,) = capsys.readouterr().err.splitlines()
    assert said in line and ended.value.exit_code == status


@pytest.mark.slow
def test_a_run_whose_text_changes_stops_and_goes_on_once_it_is_restored(tmp_path):
    (book := tmp_path / "book.txt").write_text(text := "the quick brown fox " * 500)
    config = {
        "data": {"path": str(book), "format": "text", "context": 4, "evaluated": 8},
        "model": {"name": "gpt", "width": 2, "depth": 1, "heads": 1},
        "player": "adamw",
        "train": {"rounds": 60, "batch_size": 512, "log_every": 10, "quick_compile": True},
    }

    def spoil(played, *_):
        if 10 < played < 20:
            book.write_text(text.upper())

    with pytest.raises(lab.BadInput, match="book.txt has changed"):
        lab.run(config, out=tmp_path / "run", on_progress=spoil)
    assert lab.load(tmp_path / "run").summary["status"] == "interrupted"  # so it has a checkpoint
    book.write_text(text)
    resumed, unbroken = lab.resume(tmp_path / "run"), lab.run(config, out=tmp_path / "unbroken")
    assert resumed.summary["online_loss"] == unbroken.summary["online_loss"]


def test_a_plugin_that_exits_is_not_a_success(tmp_path):
    (plugin := tmp_path / "script.py").write_text("raise SystemExit(0)")
    with pytest.raises(lab.BadInput, match="failed to load.*line 1: SystemExit"):
        Catalogue([plugin])
