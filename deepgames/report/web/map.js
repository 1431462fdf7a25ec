// The model as rows of squares: a canvas for each layer, and a square for each unit.
"use strict";

const VIRIDIS = [
  "#440154",
  "#472d7b",
  "#3b528b",
  "#2c728e",
  "#21918c",
  "#28ae80",
  "#5ec962",
  "#addc30",
  "#fde725",
];
const [NEVER_WOKE, UNKNOWN] = ["#d5d9de", "#f0d9d3"];
const MAP_HEIGHT = 460; // pixels that the squares would like to fill
const [SMALLEST_CELL, LARGEST_CELL] = [2, 40];
const FIRST_LAYERS = 30; // a button shows the rest
const EASY_CELL = 8; // the squares of a small layer stay large enough to pick

const SHADES = Array.from({ length: 129 }, (_, shade) => {
  const [stop, part] = [Math.min(shade >> 4, 7), shade === 128 ? 1 : (shade % 16) / 16];
  const channel = (colour, at) => parseInt(colour.slice(at, at + 2), 16);
  const mixed = [1, 3, 5].map((at) =>
    Math.round((1 - part) * channel(VIRIDIS[stop], at) + part * channel(VIRIDIS[stop + 1], at)),
  );
  return `rgb(${mixed})`;
});

/** Over all units, so that a filter changes no colour. The outer 1% do not stretch it. */
function colourScale(model, key) {
  const all = model.values(key);
  const sorted = all.slice().sort(); // with NaN last
  const known = sorted.subarray(0, sorted.findLastIndex(Number.isFinite) + 1);
  const outer = Math.floor(known.length / 100);
  const [low, high] = MEASURES[key].isShare ? [0, 1] : [known[outer], known.at(-1 - outer)];
  const isLog = low > 0 && high > 30 * low;
  const to = isLog ? (value) => Math.log(Math.max(value, low)) : (value) => value;
  const [start, span] = [to(low), to(high) - to(low)];
  const colourOf = (unit) => {
    if (Number.isNaN(all[unit])) return model.neverWoke(key, unit) ? NEVER_WOKE : UNKNOWN;
    const part = span ? (to(all[unit]) - start) / span : 0.5 + Math.sign(all[unit] - low);
    return SHADES[Math.round(128 * Math.max(Math.min(part, 1), 0))];
  };
  const colours = [];
  for (let unit = 0; unit < all.length; unit++) colours.push(colourOf(unit));
  return { colours, low, high, isLog, isCutBelow: known[0] < low, isCutAbove: known.at(-1) > high };
}

function showKey(key, { colours, low, high, isLog, isCutBelow, isCutAbove }) {
  const block = (className, background) => {
    const made = element("span", { className });
    made.style.background = background;
    return made;
  };
  const format = formatOf(key);
  const ramp = [
    `${isCutBelow ? "≤ " : ""}${format(low)}`,
    block("ramp", `linear-gradient(to right, ${VIRIDIS})`),
    `${isCutAbove ? "≥ " : ""}${format(high)}${isLog ? " (log scale)" : ""}`,
  ];
  const others = [
    [NEVER_WOKE, "never woke"],
    [UNKNOWN, "unknown"],
  ]
    .filter(([colour]) => colours.includes(colour))
    .flatMap(([colour, label]) => [block("square", colour), label]);
  byId("key").replaceChildren(...(low === undefined ? [] : ramp), ...others);
}

class UnitMap {
  constructor(model, onPick) {
    Object.assign(this, { model, onPick, ring: element("div", { className: "ring" }) });
    this.most = FIRST_LAYERS;
    this.rows = model.layers.map((layer) => this.makeRow(layer));
    const longest = Math.max(...model.layers.map((layer) => layer.name.length));
    byId("map").style.setProperty("--names", `${Math.min(longest * 0.42 + 3.8, 13)}rem`);
    byId("map").append(...this.rows.map((row) => row.holder));
    byId("all-layers").onclick = () => {
      this.most = Infinity;
      this.draw();
    };
    new ResizeObserver(() => {
      if (this.drawnAt !== byId("map").clientWidth) requestAnimationFrame(() => this.draw());
    }).observe(byId("map"));
  }

  makeRow(layer) {
    const canvas = element("canvas", { role: "img", ariaLabel: `The units of ${layer.name}` });
    const count = element("small");
    const name = element("div", { className: "name" }, named(layer.name), " ", count);
    const cells = element("div", { className: "cells" }, canvas);
    const row = {
      canvas,
      count,
      cells,
      holder: element("div", { className: "layer" }, name, cells),
    };
    const under = ({ offsetX, offsetY }) => {
      const [column, line] = [offsetX, offsetY].map((at) => Math.floor(at / row.cell));
      return column < row.columns ? row.units[line * row.columns + column] : undefined;
    };
    canvas.onclick = (event) => under(event) === undefined || this.onPick(under(event));
    canvas.onmouseleave = hideTooltip;
    canvas.onmousemove = (event) => {
      const unit = under(event);
      if (unit === undefined) return hideTooltip();
      const line = `${MEASURES[this.key].label}: ${this.model.text(this.key, unit)}`;
      showTooltip(event, this.model.nameOf(unit), [[line]]);
    };
    return row;
  }

  /** `units` are those to show, in order. */
  show(units, key) {
    if (key !== this.key) showKey(key, (this.scale = colourScale(this.model, key)));
    this.key = key;
    for (const row of this.rows) row.units = [];
    for (const unit of units) this.rows[this.model.layerIndex[unit]].units.push(unit);
    for (const row of this.rows) row.count.textContent = `(${asCount(row.units.length)})`;
    this.draw();
  }

  draw() {
    this.drawnAt = byId("map").clientWidth;
    const matching = this.rows.filter((row) => row.units?.length);
    const rows = matching.slice(0, this.most);
    for (const row of this.rows) row.holder.hidden = !rows.includes(row);
    byId("all-layers").hidden = rows.length === matching.length;
    byId("all-layers").textContent = `Show all ${matching.length} layers`;
    const width = rows[0]?.cells.clientWidth - 4; // the rest is for the ring
    if (!(width > LARGEST_CELL)) return;
    const lines = (row, cell) => Math.ceil(row.units.length / Math.floor(width / cell));
    const height = (cell) => rows.reduce((sum, row) => sum + cell * lines(row, cell), 0);
    let cell = LARGEST_CELL;
    while (cell > SMALLEST_CELL && height(cell) > MAP_HEIGHT) cell--;
    for (const row of rows) {
      row.cell = lines(row, EASY_CELL) <= 8 ? Math.max(cell, EASY_CELL) : cell;
      row.columns = Math.floor(width / row.cell);
      row.side = row.cell - (row.cell > 20 ? 3 : row.cell > 4 ? 1 : 0);
      this.paint(row);
    }
    this.mark(this.picked);
  }

  paint({ canvas, units, cell, columns, side }) {
    const [width, height] = [columns * cell, Math.ceil(units.length / columns) * cell];
    const ratio = cell > 4 ? Math.ceil(devicePixelRatio) : 1;
    Object.assign(canvas, { width: width * ratio, height: height * ratio });
    Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
    const context = canvas.getContext("2d");
    context.scale(ratio, ratio);
    let colour = null;
    units.forEach((unit, at) => {
      if (colour !== this.scale.colours[unit])
        context.fillStyle = colour = this.scale.colours[unit];
      context.fillRect((at % columns) * cell, Math.floor(at / columns) * cell, side, side);
    });
  }

  mark(unit) {
    this.picked = unit;
    const row = this.rows[this.model.layerIndex[unit]];
    const at = row?.units.indexOf(unit) ?? -1;
    if (at < 0) return this.ring.remove();
    Object.assign(this.ring.style, {
      left: `${(at % row.columns) * row.cell}px`,
      top: `${Math.floor(at / row.columns) * row.cell}px`,
      width: `${row.side}px`,
      height: `${row.side}px`,
    });
    row.cells.append(this.ring);
  }
}
