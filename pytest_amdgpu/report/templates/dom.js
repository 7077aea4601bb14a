// Building elements. Strings only ever become text nodes, so nothing a driver prints is read as markup.

const byId = (id) => document.getElementById(id);

function fill(node, attributes = {}, ...children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

const element = (tag, ...content) => fill(document.createElement(tag), ...content);
const svgElement = (tag, ...content) => fill(document.createElementNS("http://www.w3.org/2000/svg", tag), ...content);

const thousands = new Intl.NumberFormat("en-US").format;
const counted = (count, noun) => `${thousands(count)} ${noun}${count === 1 ? "" : "s"}`;
