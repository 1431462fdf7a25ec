// Charts, which Vega draws from the specifications of charts.py, with a tooltip and a legend.
"use strict";

const MOST_TOOLTIP_LINES = 10;
const FIRST_CHARTS = 6; // of a section; a button shows the rest
// With `ast`, Vega interprets its expressions, since the page's policy forbids eval.
const EMBEDDING = { mode: "vega", ast: true, actions: false, tooltip: false, defaultStyle: false };

const seriesOf = (spec) => spec.data[0].values;

/** Marks the point nearest to the pointer, and tells of the other series' points at its x. */
function describeNearest(event, view, cursor, { across, isShare, heading, digits }) {
  const box = cursor.parentNode.getBoundingClientRect();
  const [[left, top], toX, toY] = [view.origin(), view.scale("x"), view.scale("y")];
  const points = view.data("points").flatMap((point) => {
    const aside = box.left + left + toX(point.x) - event.clientX;
    const above = box.top + top + toY(point.y) - event.clientY;
    const isPassed = point.shape === "stretches" && (point.x === 0 || aside < 0);
    if (!Number.isFinite(point.y) || point.shape === "stars" || isPassed) return [];
    return [{ point, distance: Math.hypot((point.shape === "points" ? 1 : 50) * aside, above) }];
  });
  if (!points.length) return hideTooltip();
  const nearest = points.reduce((a, b) => (b.distance < a.distance ? b : a)).point;
  const here = points.filter(({ point }) => point.x === nearest.x);
  const format = isShare ? asShare : (value) => asNumber(value, digits);
  const lines = here
    .sort((a, b) => a.distance - b.distance)
    .slice(0, MOST_TOOLTIP_LINES)
    .sort((a, b) => b.point.y - a.point.y)
    .map(({ point }) => {
      const band = point.low === null ? "" : ` (${format(point.low)} to ${format(point.high)})`;
      const value = point.shape === "crosses" ? "diverged or off the scale" : format(point.y);
      const text = `${point.label}: ${value}${band}`;
      return [swatch(point), point === nearest ? element("b", {}, text) : text];
    });
  if (here.length > lines.length) lines.push([`and ${here.length - lines.length} more`]);
  const position = Number.isInteger(nearest.x) ? asCount(nearest.x) : asNumber(nearest.x);
  showTooltip(event, heading?.(nearest.x) ?? `${across}: ${position}`, lines);
  cursor.style.cssText = `left: ${left + toX(nearest.x)}px; top: ${top + toY(nearest.y)}px`;
  cursor.hidden = false;
}

/** `show` draws it, the first time that the figure is on the page, and sets its signals. */
function chartFigure(spec, isCaptioned) {
  const [drawing, cursor] = [element("div"), element("div", { className: "cursor", hidden: true })];
  const labels = [...new Set(seriesOf(spec).map((series) => series.label))];
  const ariaLabel = `${spec.description}. It shows ${labels.slice(0, 12).join(", ")}.`;
  const plot = element("div", { className: "plot", role: "img", ariaLabel }, drawing, cursor);
  if (spec.usermeta.isSquare) plot.style.cssText = "max-width: 420px; height: 400px";
  const caption = isCaptioned && element("figcaption", {}, named(spec.usermeta.title));
  const draw = async () => {
    await new Promise((later) => setTimeout(later)); // so that the page answers between charts
    let width = plot.clientWidth;
    const size = { width, height: plot.clientHeight - 4, autosize: { type: "fit", resize: true } };
    const { view } = await vegaEmbed(drawing, { ...spec, ...size }, { ...EMBEDDING, renderer: "svg" });
    new ResizeObserver(() => {
      if (![0, width].includes(plot.clientWidth)) view.width((width = plot.clientWidth)).runAsync();
    }).observe(plot);
    plot.onmousemove = (event) => describeNearest(event, view, cursor, spec.usermeta);
    plot.onmouseleave = hideTooltip;
    return view;
  };
  let drawn = null;
  const show = async (signals) => {
    if (!plot.isConnected || !window.vegaEmbed) return;
    const view = await (drawn ??= draw());
    const changed = Object.keys(signals).filter((k) => `${view.signal(k)}` !== `${signals[k]}`);
    for (const name of changed) view.signal(name, signals[name]);
    if (changed.length) await view.runAsync();
  };
  return { figure: element("figure", {}, caption, plot), show };
}

/** Some charts that share a legend. Call `show` once `holder` is on the page. */
class ChartGroup {
  constructor(specs, isCaptioned = true) {
    this.signals = { hidden: [], focus: [] };
    this.charts = specs.map((spec) => chartFigure(spec, isCaptioned));
    this.keys = new Map(specs.flatMap(seriesOf).map((series) => [series.label, series]));
    this.buttons = [...this.keys].map(([label, series]) => {
      const title = "Click to hide or show. Shift-click to show only this.";
      const onclick = (event) => this.toggle(label, event.shiftKey);
      return element("button", { title, onclick }, swatch(series), label);
    });
    const figures = this.charts.map(({ figure }) => figure);
    const isPaired = specs.length === 4 || new Set(specs.map((s) => s.usermeta.across)).size > 1;
    const className = isPaired ? "charts pairs" : "charts";
    const grid = element("div", { className }, ...figures.slice(0, FIRST_CHARTS));
    const more = element("button", { className: "more" }, `Show all ${specs.length}`);
    more.onclick = () => {
      grid.append(...figures.slice(FIRST_CHARTS));
      more.remove();
      this.show();
    };
    const legend = this.keys.size > 1 && element("div", { className: "legend" }, ...this.buttons);
    this.holder = element("div", {}, legend, grid, specs.length > FIRST_CHARTS && more);
  }

  toggle(label, isAlone) {
    const hidden = new Set(isAlone ? this.keys.keys() : this.signals.hidden);
    if (!hidden.delete(label)) hidden.add(label);
    return this.show({ hidden: [...hidden] });
  }

  /** Brings out the curves of these layers, if it has any of them. */
  focusOn(names) {
    return this.show({ focus: names.filter((name) => this.keys.has(name)) });
  }

  async show(changes = {}) {
    const { hidden, focus } = Object.assign(this.signals, changes);
    [...this.keys.keys()].forEach((label, at) => {
      this.buttons[at].ariaPressed = String(!hidden.includes(label));
      this.buttons[at].classList.toggle("focus", focus.includes(label));
    });
    await Promise.all(this.charts.map(({ show }) => show(this.signals)));
  }
}
