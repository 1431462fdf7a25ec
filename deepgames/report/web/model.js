// The units' figures and what they mean. A unit is known by its place among all the model's units.
"use strict";

const GAP =
  "A unit's gap is how far it alone could lower the training loss now, with the gates and all " +
  "other units held fixed. The certificate says how far that bracket can be trusted.";

/** What a reader can colour and sort by. Those that need waking are undefined until a unit wakes. */
const MEASURES = {
  relative_regret: {
    label: "Relative regret",
    needsWaking: true,
    meaning:
      "Regret is how far a unit fell behind the best fixed weights. Relative regret divides it " +
      "by the no-regret rate, which well-tuned gradient descent stays below, so that layers can " +
      "be compared.",
  },
  regret: {
    label: "Regret",
    needsWaking: true,
    meaning:
      "Regret is how much lower a unit's linearised loss would have been with the best fixed " +
      "weights in its set, for each round in which it was awake. With no set, those are no " +
      "larger than the largest that it played.",
  },
  awake_share: {
    label: "Awake share",
    isShare: true,
    format: asShare,
    meaning:
      "Awake share is the part of a unit's values, over examples and positions, that passed its gate.",
  },
  wake_rate: {
    label: "Wake rate",
    isShare: true,
    format: asShare,
    meaning: "Wake rate is the share of rounds in which a unit was awake for at least one example.",
  },
  waking_rounds: {
    label: "Waking rounds",
    format: asCount,
    meaning: "A waking round is one in which a unit was awake for at least one example.",
  },
  gap_upper: {
    label: "Gap, at most",
    isGap: true,
    format: (value) => asEnd(value, 1),
    meaning: GAP,
  },
  gap_lower: {
    label: "Gap, at least",
    isGap: true,
    format: (value) => asEnd(value, -1),
    meaning: `${GAP} Only solved units have a lower end.`,
  },
};

class Model {
  static async of(units) {
    const figures = await unpackFigures(units.figures);
    for (const key in figures) figures[key] = figures[key].firstRow();
    return new Model(units, figures);
  }

  constructor(units, figures) {
    Object.assign(this, units, { figures, count: 0 });
    for (const layer of this.layers) {
      layer.first = this.count;
      this.count += layer.count;
    }
    this.layerIndex = new Uint32Array(this.count);
    this.layers.forEach(({ first, count }, at) => this.layerIndex.fill(at, first, first + count));
    this.measures = Object.keys(MEASURES).filter((key) => key in figures);
  }

  layerOf(unit) {
    return this.layers[this.layerIndex[unit]];
  }

  nameOf(unit) {
    const layer = this.layerOf(unit);
    const depth = this.value("depth", unit);
    const where = Number.isNaN(depth) ? "" : ` at depth ${depth}`;
    return `${layer.name}, unit ${unit - layer.first}${where}`;
  }

  /** The ledger's regret of 0 for a unit that never woke would pass for a success. */
  neverWoke(key, unit) {
    return Boolean(MEASURES[key]?.needsWaking) && this.figures.waking_rounds[unit] === 0;
  }

  value(key, unit) {
    return this.neverWoke(key, unit) ? NaN : (this.figures[key]?.[unit] ?? NaN);
  }

  /** Every unit's `value`. */
  values(key) {
    const [values, woke] = [Float32Array.from(this.figures[key]), this.figures.waking_rounds];
    if (MEASURES[key].needsWaking) {
      for (let unit = 0; unit < this.count; unit++) if (woke[unit] === 0) values[unit] = NaN;
    }
    return values;
  }

  text(key, unit) {
    return this.neverWoke(key, unit) ? "never woke" : formatOf(key)(this.value(key, unit));
  }

  /** Each figure's values for the unit, at the times in `history.at`. */
  async overTime(unit) {
    this.unpackedHistory ??= unpackFigures(this.history.figures);
    const figures = await this.unpackedHistory;
    return (key) => [...(figures[key]?.column(unit) ?? this.history.at.map(() => NaN))];
  }

  /** Null if they were not kept. */
  async weightsOf(unit) {
    const { weights, first } = this.layerOf(unit);
    const row = (await unpack(weights.units)).firstRow().indexOf(unit - first);
    if (row < 0) return null;
    weights.unpacked ??= unpack(weights.values);
    return [...(await weights.unpacked).firstRow(row * weights.size, weights.size)];
  }
}

function formatOf(key) {
  return MEASURES[key].format ?? asNumber;
}
