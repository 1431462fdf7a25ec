// Numbers as text, and text as elements. No script ever parses a string as HTML.
"use strict";

const byId = (id) => document.getElementById(id);
const layerNames = new Set();

/** An element with some properties, and with children that are elements, text or nothing. */
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

/** A layer's name as a link to the search for it. Other text stays as it is. */
function named(search) {
  if (!layerNames.has(search)) return search;
  return element("a", { href: `#${new URLSearchParams({ search })}` }, search);
}

function asCount(value) {
  return value.toLocaleString("en");
}

function asNumber(value, digits = 3) {
  if (!Number.isFinite(value)) return "unknown";
  const rounded = Number(value.toPrecision(digits));
  const isPlain = rounded === 0 || (Math.abs(rounded) >= 1e-4 && Math.abs(rounded) < 1e6);
  return isPlain ? String(rounded) : rounded.toExponential();
}

/** An end of a bracket, rounded outwards: up if `side` is 1, and down if it is -1. */
function asEnd(value, side) {
  const nearest = Number(value.toPrecision(3));
  const isInside = side * (value - nearest) > 1e-5 * Math.abs(value); // packing errs by less
  const digit = 10 ** (Math.floor(Math.log10(Math.abs(value))) - 2);
  return asNumber(isInside ? nearest + side * digit : nearest);
}

/** Only none is 0%, and only all is 100%. */
function asShare(value) {
  if (!Number.isFinite(value)) return "unknown";
  const text = asNumber(100 * value);
  return text === "100" && value < 1 ? ">99.9%" : `${text}%`;
}

function swatch({ colour, dash, curve }) {
  const made = element("span", { className: curve ? "swatch" : "swatch dot" });
  made.style.borderColor = colour;
  if (dash.length) made.style.borderTopStyle = dash[0] > 3 ? "dashed" : "dotted";
  return made;
}

/** Each line is a list of children. */
function showTooltip({ clientX, clientY }, heading, lines) {
  const tooltip = byId("tooltip");
  tooltip.replaceChildren(
    element("strong", {}, heading),
    ...lines.map((line) => element("div", {}, ...line)),
  );
  tooltip.hidden = false;
  const { clientWidth, clientHeight } = document.documentElement;
  const beside = (at, size, room) => Math.max(at + 14 + size < room ? at + 14 : at - 14 - size, 2);
  tooltip.style.left = `${beside(clientX, tooltip.offsetWidth, clientWidth)}px`;
  tooltip.style.top = `${beside(clientY, tooltip.offsetHeight, clientHeight)}px`;
}

function hideTooltip() {
  for (const shown of document.querySelectorAll("#tooltip, .cursor")) shown.hidden = true;
}
