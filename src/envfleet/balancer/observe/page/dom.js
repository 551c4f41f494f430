// Building elements and writing numbers. Strings only ever become text nodes.

export const byId = (id) => document.getElementById(id);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

export const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const row = (...cells) => html("tr", {}, cells.map((cell) => html("td", {}, cell)));

export const emptyRow = (text) => html("tr", {}, html("td", { colspan: 10, class: "muted" }, text));

export const number = (value) =>
  value.toLocaleString("en", value >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 });

export const dollars = (value) => `$${value.toFixed(2)}`;

export function duration(seconds) {
  if (seconds == null) return "–";
  const units = [[3600, "h"], [60, "min"], [1, "s"]];
  const [size, unit] = units.find(([size]) => seconds >= size) ?? [0.001, "ms"];
  const count = Math.max(seconds, 0) / size;
  return `${+count.toFixed(count < 10 ? 1 : 0)} ${unit}`;
}
