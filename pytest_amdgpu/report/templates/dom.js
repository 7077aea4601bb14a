// Building elements. Strings only ever become text nodes, so nothing a driver prints is read as markup.

const byId = (id) => document.getElementById(id);

function fill(node, attributes = {}, ...children) {
  for (const name in attributes) node.setAttribute(name, attributes[name]);
  appendAll(node, children);
  return node;
}

function appendAll(node, children) {
  for (const child of children) {
    if (Array.isArray(child)) appendAll(node, child);
    else if (child || child === 0) node.append(child);
  }
}

const element = (tag, ...content) => fill(document.createElement(tag), ...content);
const svgElement = (tag, ...content) => fill(document.createElementNS("http://www.w3.org/2000/svg", tag), ...content);

/** What stands between two backticks becomes code. A lone backtick, as in a driver's `quote', stays as it is. */
const withCode = (text) =>
  text.split(/`([^`\n]+)`/).map((piece, index) => (index % 2 ? element("code", {}, piece) : piece));

const thousands = new Intl.NumberFormat("en-US").format;
const firstFew = (names, most) =>
  names.slice(0, most).join(", ") + (names.length > most ? ` and ${thousands(names.length - most)} more` : "");
const counted = (count, noun) => `${thousands(count)} ${noun}${count === 1 ? "" : "s"}`;
