// The units as a table, a page at a time. It is also the way to pick one by keyboard.
"use strict";

const PAGE_LENGTH = 10;

class UnitList {
  constructor(model, onPick, onSort) {
    Object.assign(this, { model, onPick });
    this.headers = model.measures.map((key) => {
      const button = element("button", { onclick: () => onSort(key) }, MEASURES[key].label);
      return element("th", {}, button);
    });
    byId("list").tHead.append(element("tr", {}, element("th", {}, "Unit"), ...this.headers));
    byId("previous").onclick = () => this.turnTo(this.first - PAGE_LENGTH);
    byId("next").onclick = () => this.turnTo(this.first + PAGE_LENGTH);
  }

  show(units, key, order) {
    Object.assign(this, { units, key });
    const direction = { highest: "descending", lowest: "ascending" }[order] ?? null;
    this.model.measures.forEach((column, at) => {
      this.headers[at].ariaSort = column === key ? direction : null;
      this.headers[at].className = column === key ? "" : "other";
    });
    this.turnTo(0);
  }

  turnTo(first) {
    const { model, units } = this;
    this.first = first;
    this.page = units.slice(first, first + PAGE_LENGTH);
    const rows = this.page.map((unit) =>
      element(
        "tr",
        { onclick: () => this.onPick(unit) },
        element("td", {}, element("button", {}, model.nameOf(unit))),
        ...model.measures.map((key) =>
          element("td", { className: key === this.key ? "" : "other" }, model.text(key, unit)),
        ),
      ),
    );
    byId("list").tBodies[0].replaceChildren(...rows);
    const end = first + this.page.length;
    const filtered = units.length < model.count ? ` that match, among ${asCount(model.count)}` : "";
    byId("count").textContent = units.length
      ? `${asCount(first + 1)} to ${asCount(end)} of ${asCount(units.length)} units${filtered}`
      : "No unit matches.";
    byId("previous").disabled = first === 0;
    byId("next").disabled = end === units.length;
    this.mark(this.picked);
  }

  mark(unit) {
    this.picked = unit;
    const { rows } = byId("list").tBodies[0];
    this.page.forEach((listed, at) => rows[at].classList.toggle("picked", listed === unit));
  }
}
