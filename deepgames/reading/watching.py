"""Running a trace while noting who is awake, and whatever else was asked for."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from deepgames._xla.jaxprs import Rule, bind
from deepgames.reading.counting import count_components, count_passing
from deepgames.reading.gates import Fate, Flags, Open, Paths
from deepgames.reading.graph import Arrays, Node, Notes, Runner, Value
from deepgames.reading.layers import ReadLayer
from deepgames.reading.signals import SAMPLE_ROWS, Routed, Signals, by_group, signals_of
from deepgames.reading.trace import Trace
from deepgames.reading.uses import Use
from deepgames.units.sums import times, wide


def _second_moments(values: Array) -> Array:
    return jax.vmap(lambda rows: times(rows.T, rows))(values)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tapped(signals: Signals, value: Array, probe: Array, groups: Array) -> Array:
    """`value`. The gradient in `probe` is the sum of δ δᵀ, which so escapes scans and remats."""
    return value


def _tap_backward(signals: Signals, kept: tuple[Array, Array], slope: Array) -> PyTree[Array]:
    probe, groups = kept
    moments = _second_moments(signals.by_component(slope)).astype(probe.dtype)
    return slope, jnp.zeros_like(probe).at[groups].add(moments), None


_tapped.defvjp(lambda _, value, probe, groups: (value, (probe, groups)), _tap_backward)


class Watcher(Runner):
    """`real` is False for each example that is padding, which counts for nothing."""

    def __init__(
        self, trace: Trace, needs: Collection[str], real: Array | None, run_one: Rule = bind
    ) -> None:
        super().__init__(trace.graph)
        self.trace, self.needs, self.real, self._run_one = trace, needs, real, run_one
        self._signals = {n: signals_of(layer) if needs else [] for n, layer in trace.layers.items()}
        self._taps: dict[Node, list[tuple[str, Signals]]] = {}
        self._scans: dict[str, set[Node]] = {}  # that each key's sum or probe goes into
        watched = set()
        for leaf, layer in trace.layers.items():
            for use in layer.uses:
                self._scans.setdefault(f"{leaf}", set()).update(use.node.scans)
                watched |= {pick.indices for pick in use.result.picks}
                for paths in (Paths.ALL, Paths.DIRECT):
                    watched |= trace.gates.watched(self._counted_at(use), paths)
            for number, signals in enumerate(self._signals[leaf]):
                self._scans[key := f"{leaf}.{number}"] = set(signals.use.node.scans)
                if not isinstance(signals, Routed):
                    self._taps.setdefault(signals.use.node, []).append((key, signals))
                watched.add(signals.use.node.inputs[1 - signals.use.place])
        self.watched = frozenset(watched)

    def inside(self, scan: Node, key: str) -> bool:
        what, _, whose = key.partition(" ")
        return what != "delta_moments" and scan in self._scans[whose]

    def _counted_at(self, use: Use) -> Value:
        """A scale is multiplied into a statistic first, so follow it to a value of full size."""
        value = use.output
        while use.kind == "elementwise" and len(value.readers) == 1:
            (node, _), *_ = value.readers
            if node.name not in ("mul", "add", "reshape", "broadcast_in_dim") or node.body:
                break
            value = node.outputs[0]
        return value

    def _fate(self, use: Use, paths: Paths) -> tuple[Fate, Paths]:
        gates, value = self.trace.gates, self._counted_at(use)
        # A row is awake if it is looked up, and a merged factor has a product before any gate.
        if use.kind == "embedding" or use.is_merged:
            return Open(""), paths
        paths = paths if gates.fate(value, paths) else Paths.ALL
        return gates.fate(value, paths), paths

    def _is_constant(self, layer: ReadLayer) -> bool:
        """Whether every component always passes, so that nothing need be counted."""
        fates = [self._fate(use, Paths.DIRECT)[0] for use in layer.counted]
        looks_up = any(use.result.picks for use in layer.counted)
        return not looks_up and all(isinstance(fate, Open) for fate in fates)

    def start(self) -> Notes:
        sums, probes = {}, {}
        for leaf, layer in self.trace.layers.items():
            names = [] if self._is_constant(layer) else ["passing", "components"]
            if layer.why_awake is None:
                names.append("woke")
            for name in names:
                sums[f"{name} {leaf}"] = jnp.zeros(layer.units, jnp.float32)
            for number, signals in enumerate(self._signals[leaf]):
                value, units = signals.use.output, len(signals.columns)
                groups, d = layer.units // units, len(signals.rows) + (layer.bias is not None)
                dtype = wide(value.dtype)
                if "deltas" in self.needs:
                    turns = [scan.params["length"] for scan in signals.use.node.scans]
                    probes[f"deltas {leaf}.{number}"] = jnp.zeros(
                        (*turns, *value.shape), value.dtype
                    )
                if "delta_moments" in self.needs:
                    probes[f"delta_moments {leaf}"] = jnp.zeros((groups, units, units), dtype)
                if "input_moments" in self.needs:
                    sums[f"input_moments {leaf}"] = jnp.zeros((groups, d, d), dtype)
                sums[f"rows {leaf}"] = jnp.zeros(groups, dtype)
        return Notes(sums, {}, probes)

    def apply(
        self, node: Node, inputs: list[Array], notes: Notes, turns: Mapping[Node, Array]
    ) -> Sequence[Array]:
        results = list(self._run_one(node.eqn, inputs))
        for key, signals in self._taps.get(node, ()):
            if "deltas" in self.needs:
                results[0] += notes.probes[f"deltas {key}"]
            if "delta_moments" in self.needs:
                probe = notes.probes[f"delta_moments {signals.layer.leaf}"]
                results[0] = _tapped(
                    signals, results[0], probe, jnp.asarray(signals.group_numbers(turns))
                )
        return results

    def _weights(self, value: Value) -> Array:
        """1 for each component of a real example, and 0 for one of padding. It broadcasts."""
        axis, real = self.trace.origins.example_axis.get(value), self.real
        if real is None or axis is None:
            return jnp.ones((1,) * len(value.shape), jnp.float32)
        flags = jnp.repeat(real, value.shape[axis] // len(real)).astype(jnp.float32)
        return jnp.expand_dims(flags, [a for a in range(len(value.shape)) if a != axis])

    def finish(
        self, scans: tuple[Node, ...], arrays: Arrays, notes: Notes, turns: Mapping[Node, Array]
    ) -> Notes:
        notes, known = Notes(dict(notes.sums), dict(notes.kept), notes.probes), Flags()
        for leaf, layer in self.trace.layers.items():
            for use in layer.uses:
                if use.node.scans == scans:
                    self._count(layer, use, notes.sums, arrays, known, turns)
            for number, signals in enumerate(self._signals[leaf]):
                if signals.use.node.scans == scans:
                    self._note(signals, f"{leaf}.{number}", notes, arrays, turns)
        return notes

    def _note(
        self, signals: Signals, key: str, notes: Notes, arrays: Arrays, turns: Mapping[Node, Array]
    ) -> None:
        """Add what one use of a layer shows of its inputs to the `notes`."""
        leaf, use, groups = signals.layer.leaf, signals.use, signals.group_numbers(turns)
        operand = jax.lax.stop_gradient(arrays[use.node.inputs[1 - use.place]])
        weights, most = self._weights(use.output), SAMPLE_ROWS // len(self._signals[leaf])
        if isinstance(signals, Routed):
            routes, counts = signals.routes(arrays, weights)
            if "input_sample" in self.needs:
                notes.kept[f"input_sample {key}"] = signals.routed_inputs(operand, routes, most)
            if "input_moments" not in self.needs:
                return
            inputs = signals.routed_inputs(operand, routes)
            rows = routes.sum(axis=1) if use.is_picked_in_turn(self.trace.origins) else counts.sum()
        else:
            weights = signals.by_component(jnp.broadcast_to(weights, use.output.shape))[..., :1]
            if "input_sample" in self.needs:
                sample = signals.inputs(operand, chosen := signals.sampled_components(most))
                sample = sample if self.real is None else sample * weights[:, chosen]
                notes.kept[f"input_sample {key}"] = sample
            if set(self.needs) == {"input_sample"}:
                return
            inputs, rows = signals.inputs(operand) * weights, weights.sum(axis=(1, 2))
            if "inputs" in self.needs:
                notes.kept[f"inputs {key}"] = inputs
        added = {f"rows {leaf}": rows}
        if "input_moments" in self.needs:
            added[f"input_moments {leaf}"] = _second_moments(inputs)
        for name, more in added.items():
            notes.sums[name] = notes.sums[name].at[groups].add(more.astype(notes.sums[name].dtype))

    def _count(
        self,
        layer: ReadLayer,
        use: Use,
        sums: dict[str, Array],
        arrays: Arrays,
        known: Flags,
        turns: Mapping[Node, Array],
    ) -> None:
        value, view = self._counted_at(use), use.result
        if use.kind == "elementwise":  # one player, to which every component belongs
            view = use.weights.but(picks=()).onto(value.shape, {})
        elif use.kind == "embedding":  # a row's weights are one component
            within = [a for a in range(len(view.tables)) if view.leaf_axes([a]) & use.summed]
            view = view.but(
                tables=tuple(t[:1] if a in within else t for a, t in enumerate(view.tables))
            )
        weights = self._weights(value)

        def passes(paths: Paths) -> Array | bool:
            fate, paths = self._fate(use, paths)
            is_open = isinstance(fate, Open)
            return self._flags(is_open or self.trace.gates.passing(value, paths, arrays, known))

        def counted(key: str, flags: Array | bool) -> Array:
            passing = jnp.broadcast_to(jnp.where(flags, weights, 0), value.shape)[view.window]
            return count_passing(sums[key], layer, view, passing, arrays, turns)

        if (key := f"woke {layer.leaf}") in sums:
            sums[key] = counted(key, passes(Paths.ALL))
        if (key := f"passing {layer.leaf}") in sums and use in layer.counted:
            sums[key], key = counted(key, passes(Paths.DIRECT)), f"components {layer.leaf}"
            if use.is_picked_in_turn(self.trace.origins):
                sums[key] = counted(key, True)
            else:
                sums[key] = count_components(sums[key], layer, view, jnp.mean(weights), turns)

    def _flags(self, passing: Array | bool) -> Array | bool:
        """Which components to count, given those that pass."""
        return passing

    def _is_known(self, use: Use) -> bool:
        if use.kind == "embedding" or use.is_merged:
            return True
        return self.trace.gates.is_known(self._counted_at(use), self._fate(use, Paths.DIRECT)[1])

    def is_always_open(self, layer: ReadLayer) -> bool:
        """Whether it is known, before any number is, that each unit is awake with a share of 1."""
        is_known = all(map(self._is_known, layer.counted))
        return layer.why_awake is not None and self._is_constant(layer) and is_known

    def gating(self, layer: ReadLayer, notes: Notes) -> tuple[Array, Array]:
        """Whether each unit is awake, and the share of its components that pass."""
        woke = notes.sums.get(f"woke {layer.leaf}", jnp.ones(layer.units)) > 0
        shares = jnp.ones(layer.units, jnp.float32)
        if not self._is_constant(layer):
            passing, total = (notes.sums[f"{k} {layer.leaf}"] for k in ("passing", "components"))
            # XLA divides by multiplying, which would make all of something 0.99999994.
            shares = jnp.where(passing >= total * (1 - 1e-6), passing > 0, passing / total)
            axes = self.trace.origins.example_axis
            is_blind = any(self._counted_at(use) not in axes for use in layer.counted)
            if self.real is not None and len(self.real) > 1 and is_blind:
                shares = jnp.where(self.real.all(), shares, jnp.nan)  # padding cannot be told apart
        if not all(map(self._is_known, layer.counted)):
            shares = jnp.where(woke, jnp.float32(jnp.nan), 0)
        return woke, shares

    def signals(self, layer: ReadLayer, notes: Notes, slopes: dict[str, Array]) -> dict[str, Array]:
        """What was asked for, of what the layer has. `slopes` are the gradients in the probes."""
        leaf, by_use, found = layer.leaf, self._signals[layer.leaf], dict[str, Any]()
        has_deltas = by_use and not any(isinstance(each, Routed) for each in by_use)
        is_exact = all(each.use.weights.is_exact for each in by_use)
        is_whole = has_deltas and is_exact and not layer.is_tied  # inputs times δ is its gradient
        for name, is_known in [("inputs", is_whole), ("input_sample", by_use)]:
            if is_known and name in self.needs:
                parts = [notes.kept[f"{name} {leaf}.{n}"] for n in range(len(by_use))]
                found[name] = by_group(by_use, parts)
        if is_whole and "deltas" in self.needs:
            parts = [
                slopes[f"deltas {leaf}.{n}"].reshape(-1, *s.use.output.shape)
                for n, s in enumerate(by_use)
            ]
            found["deltas"] = by_group(
                by_use, [jax.vmap(s.by_component)(p) for s, p in zip(by_use, parts, strict=True)]
            )
        for name, is_known in [("input_moments", by_use), ("delta_moments", has_deltas)]:
            if is_known and name in self.needs:
                rows = jnp.maximum(notes.sums[f"rows {leaf}"], 1)[:, None, None]
                found[name] = (notes.sums | slopes)[f"{name} {leaf}"] / rows
        return {
            name: v.squeeze(0) if len(v) == 1 else v for name, v in found.items() if v is not None
        }


class SwitchWatcher(Watcher):
    """Under a `vmap` over two sets of weights, named `AXIS`, it counts what passes in only one."""

    AXIS = "checkpoints"

    def _flags(self, passing: Array | bool) -> Array:
        return jax.lax.psum(jnp.asarray(passing, jnp.int32), self.AXIS) == 1

    def gating(self, layer: ReadLayer, notes: Notes) -> tuple[Array, Array]:
        switched, shares = super().gating(layer, notes)
        # A change in which weights are looked up would not show in the flags.
        if any(use.result.picks or not self._is_known(use) for use in layer.counted):
            return switched, jnp.full_like(shares, jnp.nan)
        return switched, jnp.zeros_like(shares) if self._is_constant(layer) else shares
