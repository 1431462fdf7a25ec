"""The training loops that the benchmark races: ours, and baselines as good as we can make them."""

import dataclasses
import importlib.util
import time
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax

import deepgames as dg

Batches = tuple[jax.Array, jax.Array]


class Mlp(nn.Module):
    widths: tuple[int, ...]
    gated: bool = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for width in self.widths:
            dense = nn.Dense(width)
            x = dg.Layer(dense, [dg.gates.relu()])(x) if self.gated else nn.relu(dense(x))
        return dg.Layer(nn.Dense(10))(x) if self.gated else nn.Dense(10)(x)


class ConvNet(nn.Module):
    """The network of the mnist-conv preset."""

    gated: bool = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for filters in (16, 32):
            conv = nn.Conv(filters, (5, 5), padding="VALID")
            if self.gated:
                x = dg.Layer(conv, [dg.gates.relu(), dg.gates.max_pool(2)])(x)
            else:
                x = nn.max_pool(nn.relu(conv(x)), (2, 2), (2, 2))
        x = x.reshape(len(x), -1)
        if not self.gated:
            return nn.Dense(10)(nn.Dropout(0.25, deterministic=False)(nn.relu(nn.Dense(128)(x))))
        x = dg.Layer(nn.Dense(128), [dg.gates.relu(), dg.gates.dropout(0.25)])(x)
        return dg.Layer(nn.Dense(10))(x)


@dataclasses.dataclass
class Contestant:
    """`advance(state)` plays every batch, and returns the next state and something to wait for."""

    advance: Callable[[Any], tuple[Any, Any]]
    state: Any
    compile_seconds: float = np.nan
    peak_bytes: float = np.nan

    def seconds(self) -> float:
        began = time.perf_counter()
        self.state, _ = jax.block_until_ready(self.advance(self.state))
        return time.perf_counter() - began


def _compiled(function: Any, state: Any, data: Any, loop: Any) -> Contestant:
    began = time.perf_counter()
    program = jax.jit(function, donate_argnums=0).lower(state, data).compile()
    seconds, use = time.perf_counter() - began, program.memory_analysis()
    peak = sum(leaf.nbytes for leaf in jax.tree.leaves(state)) + use.temp_size_in_bytes
    return Contestant(lambda state: loop(program, state), state, seconds, peak)


def _one_by_one(batches: Batches) -> list[Batches]:
    return jax.device_put(list(zip(*map(np.asarray, batches), strict=True)))


def game(model: nn.Module, player: Any, batches: Batches) -> Contestant:
    played = dg.Game(model, dg.errors.cross_entropy, player)

    def play(state: Any, batches: Batches) -> Any:
        state, metrics = played.play(state, batches)
        return state, metrics["loss"]

    state = jax.jit(played.init)(jax.random.key(0), batches[0][0])
    return _compiled(play, state, batches, lambda program, state: program(state, batches))


def plain_adam(model: nn.Module, batches: Batches, *, scanned: bool) -> Contestant:
    tx, key = optax.adam(1e-3), jax.random.key(0)

    def step(state: Any, batch: Batches) -> Any:
        def loss(params: Any) -> jax.Array:
            rngs = {"dropout": jax.random.fold_in(key, state[1][0].count)}
            logits = model.apply({"params": params}, batch[0], rngs=rngs)
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

        value, grads = jax.value_and_grad(loss)(state[0])
        updates, after = tx.update(grads, state[1])
        return (optax.apply_updates(state[0], updates), after), value

    params = jax.jit(model.init)(key, batches[0][0])["params"]
    return _looped(step, (params, tx.init(params)), batches, scanned)


def _looped(step: Any, state: Any, batches: Batches, scanned: bool) -> Contestant:
    if scanned:
        return _compiled(
            lambda state, xs: jax.lax.scan(step, state, xs),
            state,
            batches,
            lambda program, state: program(state, batches),
        )
    each = _one_by_one(batches)

    def loop(program: Any, state: Any) -> Any:
        for batch in each:
            state, value = program(state, batch)
        return state, value

    return _compiled(step, state, each[0], loop)


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def torch_adam(widths: tuple[int, ...], batches: Batches) -> Contestant:
    import torch

    device = "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu"
    xs, ys = (torch.tensor(np.asarray(values), device=device) for values in batches)
    sizes = (xs.shape[-1], *widths, 10)
    pairs = [
        (torch.nn.Linear(a, b), torch.nn.ReLU()) for a, b in zip(sizes, sizes[1:], strict=False)
    ]
    model = torch.nn.Sequential(*[part for pair in pairs for part in pair][:-1]).to(device)
    optimiser = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    torch.set_flush_denormal(True)  # as XLA does

    def advance(_: None) -> tuple[None, float]:
        for x, y in zip(xs, ys.long(), strict=True):
            optimiser.zero_grad()
            (loss := torch.nn.functional.cross_entropy(model(x), y)).backward()
            optimiser.step()
        return None, loss.item()

    return Contestant(advance, None)


def kfac_optimiser(model: nn.Module) -> Any:
    import kfac_jax

    def loss(params: Any, batch: Batches) -> jax.Array:
        logits = model.apply({"params": params}, batch[0])
        kfac_jax.register_softmax_cross_entropy_loss(logits, batch[1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    return kfac_jax.Optimizer(
        jax.value_and_grad(loss),
        l2_reg=0.0,
        num_burnin_steps=0,
        inverse_update_period=32,
        curvature_update_period=4,
        norm_constraint=0.01,
    )


def kfac(model: nn.Module, batches: Batches) -> Contestant:
    optimiser, each, key = kfac_optimiser(model), _one_by_one(batches), jax.random.key(0)
    params = model.init(key, each[0][0])["params"]

    def advance(state: Any) -> Any:
        params, inner, played = state
        for index, batch in enumerate(each, played):
            params, inner, _ = optimiser.step(
                params,
                inner,
                key,
                batch=batch,
                learning_rate=0.01,
                momentum=0.9,
                damping=0.1,
                global_step_int=index,
            )
        return (params, inner, played + len(each)), None

    return Contestant(advance, (params, optimiser.init(params, key, each[0]), 0))


def _gan(width: int, batches: Batches) -> tuple[Any, Any]:
    """The first weights and the losses of a GAN, whose batches are pairs of noise and real rows."""
    (noise, real), key = jax.tree.map(lambda values: values[0], batches), jax.random.key(0)

    def perceptron(outputs: int) -> nn.Module:
        return nn.Sequential(
            [nn.Dense(width), nn.relu, nn.Dense(width), nn.relu, nn.Dense(outputs)]
        )

    critic, maker = perceptron(1), perceptron(real.shape[1])

    def losses(params: Any, batch: Batches, key: Any = None) -> dict[str, jax.Array]:
        on_made = critic.apply(params["critic"], maker.apply(params["maker"], batch[0]))
        on_real = critic.apply(params["critic"], batch[1])
        return {
            "critic": (nn.softplus(-on_real) + nn.softplus(on_made)).mean(),
            "maker": nn.softplus(-on_made).mean(),
        }

    start = jax.jit(lambda: {"critic": critic.init(key, real), "maker": maker.init(key, noise)})
    return start(), losses


def gan_game(width: int, player: Any, batches: Batches, *, in_turn: bool) -> Contestant:
    params, losses = _gan(width, batches)
    played = dg.Game.from_losses(losses, player, in_turn=in_turn)

    def play(state: Any, batches: Batches) -> Any:
        state, metrics = played.play(state, batches)
        return state, metrics["loss"]

    first = jax.tree.map(lambda values: values[0], batches)
    state = jax.jit(played.init)(jax.random.key(0), first, params)
    return _compiled(play, state, batches, lambda program, state: program(state, batches))


def plain_gan(width: int, batches: Batches, *, in_turn: bool, scanned: bool) -> Contestant:
    (params, losses), tx = _gan(width, batches), optax.adam(1e-4)

    def step(state: Any, batch: Batches) -> Any:
        (met, adams), values = state, {}
        params = met
        for team in params:
            met = params if in_turn else met
            values[team], grads = jax.value_and_grad(
                lambda own, team=team, met=met: losses(met | {team: own}, batch)[team]
            )(params[team])
            updates, adam = tx.update(grads, adams[team])
            params = params | {team: optax.apply_updates(params[team], updates)}
            adams = adams | {team: adam}
        return (params, adams), values

    return _looped(
        step, (params, {team: tx.init(params[team]) for team in params}), batches, scanned
    )
