// Building elements. Strings only ever become text nodes, so nothing from a tree is read as markup.

const SVG = "http://www.w3.org/2000/svg";

/** `h("div.row.open", attributes, ...children)`. Classes get the prefix that scopes our CSS. */
function h(spec, attributes = {}, ...children) {
  return fill(document.createElement(spec.split(".")[0]), spec, attributes, children);
}

function svg(spec, attributes = {}, ...children) {
  return fill(document.createElementNS(SVG, spec.split(".")[0]), spec, attributes, children);
}

function fill(element, spec, attributes, children) {
  for (const name of spec.split(".").slice(1)) element.classList.add(`pt-${name}`);
  for (const [name, value] of Object.entries(attributes)) {
    if (value === null || value === undefined || value === false) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else element.setAttribute(name, value === true ? "" : value);
  }
  return put(element, ...children);
}

/** Replace the children, leaving out those that a condition turned to false or null. */
function put(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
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
  keys: "M1.5 4.5h13v7h-13zM4 7h.1M6.7 7h.1M9.3 7h.1M12 7h.1M5.5 9.3h5",
};

function icon(name) {
  return svg("svg.icon", { viewBox: "0 0 16 16", "aria-hidden": "true" }, svg("path", { d: ICONS[name] }));
}

function button(label, onclick, attributes = {}) {
  return h("button.button", { type: "button", onclick, ...attributes }, label);
}

function iconButton(name, title, onclick) {
  return h("button.button.bare", { type: "button", title, "aria-label": title, onclick }, icon(name));
}

function textInput(label, attributes = {}) {
  return h("input.input", {
    type: "text",
    "aria-label": label,
    spellcheck: "false",
    autocomplete: "off",
    "data-lm-suppress-shortcuts": "true",
    ...attributes,
  });
}

/** A row of buttons of which one is pressed. `options` are pairs of value and label. */
function choice(label, options, chosen, choose) {
  const group = h("span.choice", { role: "group", "aria-label": label });
  const press = (value) =>
    options.forEach(([v], i) => group.children[i].setAttribute("aria-pressed", v === value));
  put(group, options.map(([v, text]) => button(text, () => (press(v), choose(v)))));
  press(chosen);
  return group;
}

function menu(label, options, chosen, choose) {
  const select = h(
    "select.input",
    { "aria-label": label, title: label, onchange: () => choose(options[select.selectedIndex][0]) },
    options.map(([value, text]) => h("option", { selected: value === chosen }, text)),
  );
  return select;
}

function badge(kind, text, title) {
  return h(`span.badge.${kind}`, { title }, text);
}

function clamp(value, low, high) {
  return Math.max(low, Math.min(high, value));
}

async function copyText(text) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // A notebook served over plain HTTP, or in a frame, has no clipboard API.
    const focused = document.activeElement;
    const area = h("textarea", { style: { position: "fixed", opacity: 0 } }, text);
    document.body.append(area);
    area.select();
    const copied = document.execCommand("copy");
    area.remove();
    focused?.focus();
    if (!copied) throw new Error(`The browser refused to copy: ${text}`);
  }
}

/** Calls `changed(dark)` now and whenever the page switches theme. Gives a function that stops. */
function watchTheme(element, changed) {
  const probe = h("canvas", { width: 1, height: 1 }).getContext("2d", { willReadFrequently: true });
  const look = () => {
    if (!element.isConnected) return;
    probe.fillStyle = getComputedStyle(element).backgroundColor;
    probe.fillRect(0, 0, 1, 1);
    const [r, g, b] = probe.getImageData(0, 0, 1, 1).data;
    changed(0.3 * r + 0.59 * g + 0.11 * b < 128);
  };
  const mutations = new MutationObserver(look);
  for (const host of [document.body, document.documentElement]) mutations.observe(host, { attributes: true });
  const attached = new ResizeObserver(look);
  attached.observe(element);
  // JupyterLab may mark the body before the theme's style sheet has loaded.
  document.addEventListener("load", look, true);
  return () => {
    mutations.disconnect();
    attached.disconnect();
    document.removeEventListener("load", look, true);
  };
}
