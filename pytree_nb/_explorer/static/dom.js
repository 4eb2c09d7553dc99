// @ts-check
// Building elements. Strings only ever become text nodes, so nothing from a tree is read as markup.

/** @typedef {Node | string | number | boolean | null | undefined | Child[]} Child */
/** @typedef {{ [Type in keyof HTMLElementEventMap as `on${Type}`]?: (event: HTMLElementEventMap[Type]) => unknown }} Handlers */
/** @typedef {Handlers & { style?: Record<string, string>, [name: string]: unknown }} Attributes */
/** @typedef {keyof typeof ICONS} IconName */

const SVG = "http://www.w3.org/2000/svg";

/**
 * `h("div.row.open", attributes, ...children)`. Classes get the prefix that scopes our CSS.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag | `${Tag}.${string}`} spec
 * @param {Attributes} attributes
 * @param {...Child} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function h(spec, attributes = {}, ...children) {
  return fill(document.createElement(/** @type {Tag} */ (spec.split(".")[0])), spec, attributes, children);
}

/**
 * @param {string} spec
 * @param {Attributes} attributes
 * @param {...Child} children
 */
export function svg(spec, attributes = {}, ...children) {
  return fill(document.createElementNS(SVG, spec.split(".")[0]), spec, attributes, children);
}

/**
 * @template {HTMLElement | SVGElement} E
 * @param {E} element
 * @param {string} spec
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
function fill(element, spec, attributes, children) {
  for (const name of spec.split(".").slice(1)) element.classList.add(`pt-${name}`);
  for (const [name, value] of Object.entries(attributes)) {
    if (value === null || value === undefined || value === false) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), /** @type {EventListener} */ (value));
    else if (name === "style") Object.assign(element.style, value);
    else element.setAttribute(name, value === true ? "" : String(value));
  }
  return put(element, ...children);
}

/**
 * @param {Child} child
 * @returns {(Node | string)[]}
 */
function nodesOf(child) {
  if (Array.isArray(child)) return child.flatMap(nodesOf);
  return child ? [child instanceof Node ? child : String(child)] : [];
}

/**
 * Replace the children, leaving out those that a condition turned to false or null.
 * @template {Element} E
 * @param {E} element
 * @param {...Child} children
 */
export function put(element, ...children) {
  element.replaceChildren(...nodesOf(children));
  return element;
}

const ICONS = {
  fold: "M6 4l4 4-4 4",
  search: "M11 11l3 3M7 12A5 5 0 1 0 7 2a5 5 0 0 0 0 10z",
  copy: "M5.5 5.5h8v8h-8zM10.5 3v-.5h-8v8H3",
  close: "M4 4l8 8M12 4l-8 8",
  refresh: "M13.5 8A5.5 5.5 0 1 1 11.9 4.1M12.5 1.5v3h-3",
  unfold: "M5 6l3-3 3 3M5 10l3 3 3-3",
  refold: "M5 3l3 3 3-3M5 13l3-3 3 3",
  plus: "M3.5 8h9M8 3.5v9",
  minus: "M3.5 8h9",
  fit: "M2.5 6V2.5H6M10 2.5h3.5V6M13.5 10v3.5H10M6 13.5H2.5V10",
  about: "M8 14A6 6 0 1 0 8 2a6 6 0 0 0 0 12zM8 7.5V11M8 5h.01",
  keys: "M1.5 4.5h13v7h-13zM4 7h.1M6.7 7h.1M9.3 7h.1M12 7h.1M5.5 9.3h5",
};

/** @param {IconName} name */
export function icon(name) {
  return svg("svg.icon", { viewBox: "0 0 16 16", "aria-hidden": "true" }, svg("path", { d: ICONS[name] }));
}

/**
 * The nearest element that matches `selector`, at or above the target of an event.
 * @param {Event} event
 * @param {string} selector
 */
export function startsIn(event, selector) {
  return event.target instanceof Element ? event.target.closest(selector) : null;
}

/**
 * @param {HTMLCanvasElement} canvas
 * @param {CanvasRenderingContext2DSettings} settings
 */
export function penOf(canvas, settings = {}) {
  const pen = canvas.getContext("2d", settings);
  if (!pen) throw new Error("The browser gives no canvas to draw on.");
  return pen;
}
