"""Certifying a run folder."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from deepgames._xla.batching import one_lapack_thread
from deepgames.analysis.responses import Responses
from deepgames.game.state import GameState
from deepgames.game.teams import Teams
from deepgames.lab.build.experiment import Experiment
from deepgames.lab.build.model import precision_that_runs
from deepgames.lab.certificate import measures
from deepgames.lab.certificate.headline import headline
from deepgames.lab.certificate.layer_moves import Move, Trials
from deepgames.lab.certificate.replay import check_recording, difference, plan_recording, replay
from deepgames.lab.certificate.sentences import Terms, comparators, health_warnings, screen
from deepgames.lab.certificate.unit_moves import (
    Savings,
    savings_by_ledger,
    savings_by_replay,
    savings_now,
)
from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.config.catalogue import Catalogue
from deepgames.lab.store.checkpoints import kept_rounds, read_checkpoint
from deepgames.lab.store.folder import FORMAT, plain, read_summary, require_writable, write_json
from deepgames.lab.store.formatting import skipping_warnings
from deepgames.lab.store.reopening import reopen, require_unedited
from deepgames.lab.train.engine import Engine
from deepgames.units.ledger import accounts, skipped_rounds
from deepgames.units.stand_ins import has_evaluation_weights
from deepgames.units.trees import Inputs, Outputs, Params

AGREEMENT = 1e-3  # a replay that is this close to the run gives the three digits that are reported
_WHY_REPLAYS_DIFFER = (
    "Training magnifies differences in rounding, which arise on a GPU, in a sweep, and with "
    "another machine, version or number of cores"
)


def _beats_a_constant(experiment: Experiment, score: dict[str, float]) -> bool:
    """Whether it fits the training data clearly better than the best fixed prediction does."""
    task, source = experiment.setup.task, experiment.source
    y = jax.tree.leaves(source.on_host(source.evaluated["train"])[1])[0]
    if task.is_classification and (task.own_error is None or np.isfinite(score["error"])):
        shares = np.unique(y, return_counts=True)[1] / y.size
        constant = {"error": 1 - shares.max()}
        if task.error_name == "cross_entropy":  # a rare class can be learnt, and never be likeliest
            constant["loss"] = -shares @ np.log(shares)
    elif task.own_error is not None:
        constant = {"loss": np.inf}  # what a constant would score is unknown
    else:
        constant = {"loss": np.var(np.asarray(y), axis=0, dtype=np.float64).sum()}
    return any(score[name] < 0.95 * figure for name, figure in constant.items())


def _at_the_weights(
    experiment: Experiment, state: GameState, x64: bool
) -> tuple[Savings, list[Move], dict[str, Any]]:
    """Units' gaps, the moves that were found, and the measures, all in evaluation mode."""
    game, source, played = experiment.game, experiment.source, int(state.rounds) - 1

    def apply(params: Params, x: Inputs) -> Outputs:
        return experiment.setup.evaluate(state.replace(params=params).variables, x)

    with jax.enable_x64(x64), blame("certify.nash"):  # JAX's settings are a thread's own
        radii = {name: np.sqrt(account.reach) for name, account in accounts(state).items()}
        data = source.on_host(source.evaluated["train"], played)
        problem = apply, game.error, state.params, data, game.action_sets(state)
        responses = Responses(*problem, penalty=game.penalty, radii=radii, layout=experiment.shapes)
        kkt, now = savings_now(experiment, responses, radii)
        trials = Trials(experiment, responses, played)
        moves = trials.layer_moves(experiment.players)
        if leader := now.leader():
            best = now.found[leader[0]]
            moves += trials.unit_move(*leader, np.asarray(best.weights)[:, best.units == leader[1]])
        found = {
            "kkt_gap": measures.kkt_gaps(kkt, state.links["ledger"]),
            "nash_gap": measures.nash_gaps(responses, now),
            "gates": measures.gates(experiment, responses, trials.is_sample),
        }
    return now, moves, found


def _caveats(experiment: Experiment, summary: dict[str, Any], apart: float | None) -> list[str]:
    """What a reader should know of how the run, or its replay, came about."""
    said = list(experiment.catalogue.warnings)
    if summary["status"] != "finished":
        said.append(f"this run is {summary['status']}. Its last checkpoint is used.")
    precision = precision_that_runs(experiment.config.train)
    if precision != "float32":
        said.append(
            f"the network multiplies in {precision}, so figures and brackets that need a pass "
            f"through it hold only to about two digits."
        )
    if summary.get("precision", precision) != precision:
        said.append(f"the run's precision was {summary['precision']}, but here it is {precision}.")
    if experiment.game.sown_losses:
        said.append("the regrets count the losses that the model sows. The savings now do not.")
    if has_evaluation_weights(experiment.shapes):
        said.append(
            "a schedule-free optimiser trains at one set of weights and is judged at another. The "
            "regrets are of the first. The training loss and the gaps are of the second."
        )
    if experiment.config.train.keep_best and summary["best_round"] not in (None, summary["rounds"]):
        said.append(
            f"unless certify.at_round says otherwise, this is of the last weights, and not of the "
            f"best, which are those of round {summary['best_round']}."
        )
    if apart and apart <= AGREEMENT:
        said.append(
            f"the replay was rounded differently from the run, so the figures that need past "
            f"rounds hold only to about {apart:.1g} of their size."
        )
    elif apart:
        said.append(
            f"the replay did not repeat the run, so it was not used, and figures that need past "
            f"rounds are left out. {_WHY_REPLAYS_DIFFER}."
        )
    return said


def certify(
    folder: str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    plugins: Sequence[str | Path] = (),
    accept_changes: bool = False,
    **objects: Any,
) -> dict[str, Any]:
    """Measure how far a run is from equilibrium, and write its `certificate.json`.

    Args:
        folder: the run folder.
        overrides: values for the keys under "certify", and for "data.path" if the data have moved.
        plugins: the Python files that the run was made with.
        accept_changes: whether to go on if a plugin has changed since then.
        **objects: the objects that the run was given, as for `run`.

    Returns:
        The certificate. Its "headline" has the main figures, its "sentences" say them in words,
        and its "measures" hold every unit's.

    >>> certify("first", {"certify.nash": "all"})["replay_is_identical"]  # doctest: +SKIP
    True
    """
    folder = Path(folder)
    catalogue = Catalogue(plugins, summary := read_summary(folder), objects, accept_changes)
    require_writable(folder)
    experiment = reopen(folder, overrides or {}, catalogue, ["certify", "data.path"])
    if isinstance(experiment.game, Teams):
        raise BadInput(
            f"{folder} is a game between teams, each with a loss of its own. A certificate is "
            f"about one loss that all units share, and needs the model's outputs apart from its "
            f"error. Every unit's regret is in units.csv and in the report."
        )
    stored = read_checkpoint(folder)
    if stored is None or not stored.progress["rounds"]:
        raise BadInput(f"{folder} has no checkpoint after any round, so nothing can be certified.")
    require_unedited(stored, experiment.config, experiment.rounds, experiment.catalogue)
    played, kept = stored.progress["rounds"], kept_rounds(folder)
    at_round = experiment.config.certify.at_round or played
    if at_round > played:
        raise BadInput(f"certify.at_round: the run has only {played:,} rounds.")
    # The first checkpoint from that round on is what a replay is checked against.
    stored = read_checkpoint(folder, min(rounds for rounds in kept if rounds >= at_round)) or stored
    state, is_kept = stored.state(experiment.check()), stored.rounds == at_round
    choices = f"Give a round that has a checkpoint: {', '.join(map(str, kept))}."
    if not is_kept and not experiment.config.certify.replay:
        raise BadInput(f"certify.at_round needs a replay, but certify.replay is false. {choices}")
    engine = Engine(experiment)
    online_loss = stored.progress["loss_sum"] / stored.progress["examples"]
    check_recording(experiment, with_hindsight=False)
    recording = experiment.config.certify.replay and plan_recording(experiment, state, at_round)
    sizes = experiment.source.round_sizes(0, at_round)
    # The replay spends most of its time on one core, so the stored weights' gaps go beside it.
    with one_lapack_thread(), ThreadPoolExecutor(1) as beside:

        def begin(state: GameState) -> Future[tuple[Savings, list[Move], dict[str, Any]]]:
            weights = engine.evaluated(state)
            return beside.submit(_at_the_weights, experiment, weights, jax.enable_x64.value)

        pending, apart = begin(state) if is_kept else None, None
        run = replay(engine, at_round, recording) if recording else None
        ledger = state.links["ledger"]
        if run and is_kept:
            apart = difference(experiment, run.final, state)
            # A format-1 ledger lacks some sums, which an identical replay has.
            ledger = run.ledgers[-1] if apart == 0 else ledger
            run = run if apart <= AGREEMENT else None
        elif run:
            ended, *_ = engine.play(
                jax.device_put(run.final, may_alias=False), at_round, stored.rounds
            )
            if (apart := difference(experiment, ended, state)) > AGREEMENT:
                raise BadInput(
                    f"certify.at_round: a replay does not lead to the run's checkpoint of round "
                    f"{stored.rounds:,}, so its weights after round {at_round:,} are not the "
                    f"run's. {_WHY_REPLAYS_DIFFER}. {choices}"
                )
            state, ledger = run.final, run.ledgers[-1]
            online_loss = float(np.average(run.losses.astype(float), weights=sizes))
        pending, found = pending or begin(state), {}
        if run:
            past = savings_by_replay(experiment, run)
            found = measures.of_the_replay(experiment, run)
        else:
            past = savings_by_ledger(experiment, state, online_loss * sizes.sum() / sizes.min())
        now, moves, of_the_weights = pending.result()
    now.doubt = past.doubt = now.doubt or past.doubt
    found = plain(measures.of_the_ledger(ledger, past, found) | found | of_the_weights)
    score = engine.evaluate(engine.evaluated(state), "train").means
    skipped = skipped_rounds(run.final if run else state).item()
    terms, sets = Terms.of(experiment), comparators(experiment, state)
    health = health_warnings(found["gates"], terms, _beats_a_constant(experiment, score))
    caveats = [*_caveats(experiment, summary, apart), *skipping_warnings(skipped)]
    caveats = [f"Warning: {text}" for text in caveats]
    certificate = {
        "format": FORMAT,
        "at_round": at_round,
        "headline": headline(experiment, now, past, moves, sets, online_loss, score["loss"]),
        "replay_is_identical": None if apart is None else apart == 0,
        "replay_difference": apart,
        "skipped_rounds": skipped,
        "train_examples": len(experiment.source.evaluated["train"]),
        "train_loss": score["loss"],
        "train_error": score["error"],
        "sets": sets,
        "options": experiment.config.certify.model_dump(),
        "warnings": [*caveats, *health],
    }
    certificate = plain(certificate) | {"measures": found}
    verdict, *figures = screen(certificate, terms)
    certificate = {"sentences": [*health, verdict, *caveats, *figures], **certificate}
    if experiment.source.in_order or experiment.source.changes:
        certificate["sentences"] += measures.as_the_data_change(found)
    write_json(folder / "certificate.json", certificate)
    return certificate
