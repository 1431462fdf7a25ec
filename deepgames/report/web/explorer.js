// The controls, which filter and sort the units for the map, the list and the panel. Their choices
// are kept in the page's address, so that links, Back and reloading all lead to the same view.
"use strict";

/** Each is offered only if the page has the figure that it `needs`. */
const SUBSETS = {
  all: { label: "All units", needs: "waking_rounds", has: () => true },
  slept: {
    label: "Slept at times",
    needs: "wake_rate",
    has: (of, unit) => of.wake_rate[unit] < 1 && of.waking_rounds[unit] > 0,
  },
  never: {
    label: "Never woke",
    needs: "waking_rounds",
    has: (of, unit) => of.waking_rounds[unit] === 0,
  },
  dead: { label: "Dead now", needs: "dead", has: (of, unit) => of.dead[unit] === 1 },
  rate: {
    label: "Above the no-regret rate",
    needs: "relative_regret",
    has: (of, unit) => of.relative_regret[unit] > 1,
  },
  bound: {
    label: "Above their bound",
    needs: "bounded_regret",
    has: (of, unit) => of.bounded_regret[unit] > of.bound[unit],
  },
  solved: {
    label: "Gap was solved",
    needs: "gap_lower",
    has: (of, unit) => !Number.isNaN(of.gap_lower[unit]),
  },
};

/** The layers that a search names, whole or else in part, and the unit's number if it has one. */
function searched(model, search) {
  const text = search.trim().toLowerCase();
  const called = (name) => model.layers.filter((layer) => layer.name.toLowerCase() === name);
  const [, start, number] = text.match(/^(.*?)(?:,? unit|^unit|,?) +(\d+)(?: at depth \d+)?$/) ?? [];
  const [name, only] = number && !called(text).length ? [start, Number(number)] : [text, null];
  const like = model.layers.filter((layer) => layer.name.toLowerCase().includes(name));
  return { layers: called(name).length ? called(name) : like, only };
}

/** Units whose figure is unknown come last in either order. */
function chosenUnits(model, { measure: key, order, subset, search, least }) {
  const [units, { figures }, { has }] = [[], model, SUBSETS[subset]];
  const [{ layers, only }, fewest] = [searched(model, search), Number(least)];
  for (const { first, count } of layers) {
    for (let unit = first; unit < first + count; unit++) {
      if (only !== null && unit !== first + only) continue;
      if (figures.waking_rounds[unit] >= fewest && has(figures, unit)) units.push(unit);
    }
  }
  if (order === "place") return units;
  const values = model.values(key);
  const known = units.filter((unit) => !Number.isNaN(values[unit]));
  known.sort(
    order === "highest" ? (a, b) => values[b] - values[a] : (a, b) => values[a] - values[b],
  );
  return known.concat(units.filter((unit) => Number.isNaN(values[unit])));
}

async function explore(model, groups) {
  const form = byId("controls");
  const map = new UnitMap(model, pickAndReveal);
  const list = new UnitList(model, pickAndReveal, sortBy);
  const choices = () => Object.fromEntries(new FormData(form));
  const remember = (more) =>
    history.replaceState(null, "", `#${new URLSearchParams({ ...choices(), ...more })}`);

  async function pick(unit) {
    map.mark(unit);
    list.mark(unit);
    const parts = unit === undefined ? [remark("No unit matches.")] : await unitPanel(model, unit);
    if (unit !== map.picked) return; // a later pick overtook it
    byId("unit").replaceChildren(...parts.map((part) => part.holder ?? part));
    await Promise.all(parts.map((part) => part.show?.()));
  }

  async function pickAndReveal(unit) {
    remember({ unit });
    await pick(unit);
    const { top } = byId("unit").getBoundingClientRect();
    if (top < 0 || top > 0.8 * innerHeight) byId("unit").scrollIntoView();
  }

  /** The panel shows the top row, unless the address gives another unit of the list. */
  async function refresh(wanted) {
    const { measure, order, subset, search, least } = choices();
    const [units, { meaning, isGap }] = [chosenUnits(model, choices()), MEASURES[measure]];
    byId("meaning").textContent =
      meaning + (isGap && model.gapNote ? ` These are ${model.gapNote}.` : "");
    byId("clear").disabled = subset === "all" && !search && !least;
    map.show(units, measure);
    list.show(units, measure, order);
    await pick(units.includes(wanted) ? wanted : units[0]);
    const layers = choices().search.trim() ? searched(model, choices().search).layers : [];
    await Promise.all(groups.map((group) => group.focusOn(layers.map(({ name }) => name))));
  }

  function choose(changes) {
    for (const [name, value] of Object.entries(changes)) form[name].value = value;
    remember();
    refresh();
  }

  function sortBy(measure) {
    const isReversal = measure === choices().measure && choices().order === "highest";
    choose({ measure, order: isReversal ? "lowest" : "highest" });
  }

  async function followAddress() {
    const given = new URLSearchParams(location.hash.slice(1));
    form.reset();
    for (const control of form.querySelectorAll("[name]")) {
      if (given.has(control.name)) control.value = given.get(control.name);
      if (control.selectedIndex < 0) control.selectedIndex = 0;
    }
    await refresh(Number(given.get("unit") ?? NaN));
  }

  if (model.sample) SUBSETS.dead.label = "Asleep on the sample";
  const subsets = Object.entries(SUBSETS).filter(([, { needs }]) => needs in model.figures);
  form.measure.append(...model.measures.map((key) => new Option(MEASURES[key].label, key)));
  form.subset.append(...subsets.map(([key, { label }]) => new Option(label, key)));
  form.oninput = () => choose({});
  form.onsubmit = (event) => event.preventDefault();
  byId("clear").onclick = () => choose({ subset: "all", search: "", least: "" });
  const isOfSection = () => byId(location.hash.slice(1) || "no section");
  addEventListener("hashchange", () => isOfSection() || followAddress());
  addEventListener("click", ({ target }) => {
    // Later, so that Back returns to where the link is.
    if (target.matches('a[href^="#search="]')) setTimeout(() => byId("units").scrollIntoView());
  });
  await followAddress();
  if (location.hash.startsWith("#search=")) byId("units").scrollIntoView();
}

// The body's `data-ready` is the millisecond in which the page was drawn.
(async () => {
  const { charts, units, unitCharts } = JSON.parse(byId("data").textContent);
  for (const { name } of units?.layers ?? []) layerNames.add(name);
  const groups = [...document.querySelectorAll("[data-charts]")].map((place) => {
    const group = new ChartGroup(charts[place.dataset.charts]);
    place.append(group.holder);
    return group;
  });
  addEventListener("scroll", hideTooltip);
  if (units) await explore(await Model.of({ ...units, charts: unitCharts }), groups);
  await Promise.all(groups.map((group) => group.show()));
  document.body.dataset.ready = Math.round(performance.now());
})();
