// @ts-check
// Buttons, inputs and badges.

/** @import { Attributes, IconName } from "./dom.js" */

import { h, icon } from "./dom.js";

/**
 * @param {string} label
 * @param {() => unknown} onclick
 * @param {Attributes} attributes
 */
export function button(label, onclick, attributes = {}) {
  return h("button.button", { type: "button", onclick, ...attributes }, label);
}

/**
 * @param {IconName} name
 * @param {string} title
 * @param {() => unknown} onclick
 */
export function iconButton(name, title, onclick) {
  return h("button.button.bare", { type: "button", title, "aria-label": title, onclick }, icon(name));
}

/**
 * @param {string} label
 * @param {Attributes} attributes
 */
export function textInput(label, attributes = {}) {
  return h("input.input", {
    type: "text",
    "aria-label": label,
    spellcheck: "false",
    autocomplete: "off",
    "data-lm-suppress-shortcuts": "true",
    ...attributes,
  });
}

/**
 * A row of buttons of which one is pressed. `options` are pairs of value and label.
 * @template T
 * @param {string} label
 * @param {[T, string, ...unknown[]][]} options
 * @param {T} chosen
 * @param {(value: T) => unknown} choose
 */
export function choice(label, options, chosen, choose) {
  const group = h("span.choice", { role: "group", "aria-label": label });
  /** @param {T} pressed */
  const press = (pressed) => {
    for (const [i, [value]] of options.entries())
      group.children[i].setAttribute("aria-pressed", String(value === pressed));
  };
  for (const [value, text] of options) {
    group.append(
      button(text, () => {
        press(value);
        choose(value);
      }),
    );
  }
  press(chosen);
  return group;
}

/**
 * @template T
 * @param {string} label
 * @param {[T, string, ...unknown[]][]} options
 * @param {T} chosen
 * @param {(value: T) => unknown} choose
 */
export function menu(label, options, chosen, choose) {
  /** @type {HTMLSelectElement} */
  const select = h(
    "select.input",
    { "aria-label": label, title: label, onchange: () => choose(options[select.selectedIndex][0]) },
    options.map(([value, text]) => h("option", { selected: value === chosen }, text)),
  );
  return select;
}

/**
 * @param {string} kind
 * @param {string} text
 * @param {string | null} [title]
 */
export function badge(kind, text, title) {
  return h(`span.badge.${kind}`, { title }, text);
}
