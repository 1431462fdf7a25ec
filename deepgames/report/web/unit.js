// One unit, closely: its figures, its regret against its bound, when it slept, and its weights.
"use strict";

const MOST_BARS = 5000;

const remark = (text) => element("p", { className: "note small" }, text);
const heading = (text) => element("h4", {}, text);

/** One of curves.py's blank charts, with `fill(series)` giving what each of its series holds. */
function filledChart(blank, fill, tooltip) {
  const spec = structuredClone(blank);
  const filled = seriesOf(spec).map((series) => ({ ...series, ...fill(series) }));
  spec.data[0].values = filled.filter(({ y }) => y.some(Number.isFinite));
  Object.assign(spec.usermeta, tooltip);
  return new ChartGroup([spec], false);
}

function gapText(model, unit) {
  const [lower, upper] = ["gap_lower", "gap_upper"].map((key) => model.text(key, unit));
  if (lower === "unknown") return upper === "unknown" ? upper : `at most ${upper}`;
  return upper === "unknown" ? `at least ${lower}` : `${lower} to ${upper}`;
}

function figuresOf(model, unit) {
  const keys = model.measures.filter((key) => !MEASURES[key].isGap);
  const pairs = keys.map((key) => [MEASURES[key].label, model.text(key, unit)]);
  if (Number.isFinite(model.value("bound", unit)) && !model.neverWoke("regret", unit)) {
    pairs.push([boundLabel(model.layerOf(unit), "Bound"), asNumber(model.value("bound", unit))]);
  }
  if (keys.length < model.measures.length) {
    pairs.push([model.gapNote ? `Gap, ${model.gapNote}` : "Gap", gapText(model, unit)]);
  }
  const items = pairs.map(([label, text]) =>
    element("div", {}, element("dt", {}, label), element("dd", {}, text)),
  );
  return element("dl", {}, ...items);
}

function boundLabel({ boundOn }, word) {
  return boundOn && boundOn !== "external" ? `${word} on ${boundOn} regret` : word;
}

function regretOverTime(model, unit, valuesOf) {
  const layer = model.layerOf(unit);
  const woke = valuesOf("waking_rounds");
  if (!woke.at(-1)) return [remark("It never woke, so it has no regret.")];
  const curve = (key) => valuesOf(key).map((value, at) => (woke[at] ? value : NaN));
  const [regret, bound, bounded] = ["regret", "bound", "bounded_regret"].map(curve);
  const isSame = bounded.every((value, at) => Object.is(value, regret[at]));
  const curves = {
    regret: { y: regret },
    "no-regret rate": { y: curve("no_regret_rate") },
    bound: { y: bound, label: boundLabel(layer, "bound") },
    "bounded regret": { y: isSame ? [] : bounded, label: `${layer.boundOn || "bounded"} regret` },
  };
  const all = Object.values(curves).flatMap(({ y }) => y.filter(Number.isFinite));
  if (!all.length) return [remark("Its regret is not finite.")];
  const isLog = Math.min(...all) > 0 && Math.max(...all) > 5 * Math.min(...all);
  const { at: x, digits } = model.history;
  const blank = model.charts[isLog ? "logRegret" : "regret"];
  const chart = filledChart(blank, ({ label }) => ({ x, ...curves[label] }), { digits });
  if (!bound.some(Number.isFinite)) return [chart, remark(model.withoutBound)];
  if (bounded.some(Number.isFinite)) return [chart];
  return [chart, remark("The bound is on another kind of regret, which was not measured.")];
}

function sleepOverTime(model, unit, valuesOf) {
  const [ends, woke] = [
    [0, ...model.history.at],
    [0, ...valuesOf("waking_rounds")],
  ];
  const stretches = model.history.at.flatMap((end, at) =>
    end > ends[at] ? [{ start: ends[at], end, awake: woke[at + 1] - woke[at] }] : [],
  );
  // A team may take several steps in a round, and its units can wake in each.
  const steps = Math.round(woke.at(-1) / model.value("wake_rate", unit) / ends.at(-1));
  const asleep = ({ start, end, awake }) => 1 - awake / (steps * (end - start));
  if (!woke.at(-1)) return remark("It slept throughout.");
  if (model.hasRounds && !stretches.some(asleep)) return remark("It was awake in every round.");
  const y = stretches.map(model.hasRounds ? asleep : ({ awake }) => awake);
  const points = { x: [0, ...stretches.map(({ end }) => end)], y: [y[0], ...y] };
  const heading = (end) =>
    model.hasRounds
      ? `rounds ${asCount(ends[ends.indexOf(end) - 1] + 1)} to ${asCount(end)}`
      : `before saved state ${end}`;
  return filledChart(model.charts.sleep, () => points, { heading, digits: 12 });
}

/** In one channel, red is positive and blue is negative. Three channels are colours. */
function weightImage(weights, [height, width, channels]) {
  const values = weights.slice(0, height * width * channels);
  const largest = values.reduce((most, value) => Math.max(most, Math.abs(value) || 0), 0);
  const image = new ImageData(width, height);
  for (let pixel = 0; pixel < height * width; pixel++) {
    const at = (channel) => values[pixel * channels + channel] / (largest || 1);
    const full = at(0) > 0 ? [207, 52, 52] : [31, 111, 180];
    const colour = full.map((level, channel) =>
      channels === 3 ? 127.5 * (1 + at(channel)) : 255 + (level - 255) * Math.abs(at(0)),
    );
    image.data.set([...colour, 255], 4 * pixel);
  }
  const title = `Its weights as an image${channels === 3 ? "" : " of the first channel. Red is positive"}.`;
  const canvas = element("canvas", { width, height, title, role: "img", ariaLabel: title });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

async function weightsOf(model, unit) {
  const layer = model.layerOf(unit);
  if (!layer.weights) return [remark(model.withoutWeights)];
  const weights = await model.weightsOf(unit);
  if (!weights) {
    const kept = `${asCount(layer.weights.units.width)} of this layer's ${asCount(layer.count)} units`;
    return [
      remark(`Its weights were not kept. The page has those of ${kept}, with the most regret.`),
    ];
  }
  const y = weights.slice(0, MOST_BARS);
  const isBias = (at) => layer.weights.hasBias && at === weights.length - 1;
  const heading = (at) => (isBias(at) ? "bias" : `weight ${at}`);
  const points = { x: y.map((_, at) => at), y };
  const chart = filledChart(model.charts.weights, () => points, { heading });
  const pixels = layer === model.layers[0] && model.imageShape?.reduce((a, b) => a * b);
  const isImage = pixels === weights.length - layer.weights.hasBias;
  chart.holder.className = "pictured";
  if (isImage) chart.holder.append(weightImage(weights, model.imageShape));
  return [
    chart,
    y.length < weights.length && remark(`The first ${asCount(MOST_BARS)} are drawn.`),
    isBias(y.length - 1) && remark("The last is its bias."),
  ];
}

/** Its parts are elements, and groups of charts. */
async function unitPanel(model, unit) {
  const [{ history }, layer] = [model, model.layerOf(unit)];
  const size = model.value("weights", unit);
  const asleep = model.sample
    ? `nothing in ${model.sample} wakes it now, though other examples may`
    : "dead: no training example wakes it now";
  const facts = [
    layer.player,
    `${asCount(size)} ${size === 1 ? "weight" : "weights"}`,
    "norm" in model.figures && `norm ${asNumber(model.value("norm", unit))}`,
    model.value("dead", unit) === 1 && asleep,
  ];
  const parts = [
    element("h3", {}, named(layer.name), model.nameOf(unit).slice(layer.name.length)),
    remark(facts.filter(Boolean).join(" · ")),
    figuresOf(model, unit),
    heading("Regret per waking round, so far"),
  ];
  if (history) {
    const valuesOf = await model.overTime(unit);
    parts.push(
      ...regretOverTime(model, unit, valuesOf),
      heading(
        model.hasRounds
          ? "When it slept, as a share of rounds"
          : "Rounds awake since the state before",
      ),
      sleepOverTime(model, unit, valuesOf),
    );
  } else {
    parts.push(remark(model.withoutHistory));
  }
  parts.push(heading("Weights"), ...(await weightsOf(model, unit)));
  if (history?.digits < 3) {
    const kept =
      history.at.length < history.of ? `${history.at.length} of ${history.of} points and ` : "";
    parts.push(remark(`To keep the page small, a unit's curves have ${kept}two digits.`));
  }
  return parts.filter(Boolean);
}
