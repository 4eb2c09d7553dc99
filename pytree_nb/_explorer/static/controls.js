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
    ...attributes,
  });
}

/**
 * A box that narrows a list as one types. Enter and ↓ move on to the list, and Esc clears it too.
 * @param {string} label
 * @param {Attributes} attributes
 * @param {(query: string) => unknown} search
 * @param {(key: string) => unknown} leave
 */
export function searchBox(label, attributes, search, leave) {
  /** @type {HTMLInputElement} */
  const box = textInput(label, {
    ...attributes,
    oninput: () => search(box.value),
    onkeydown: (event) => {
      if (!["Enter", "ArrowDown", "Escape"].includes(event.key)) return;
      event.preventDefault();
      event.stopPropagation();
      if (event.key === "Escape") {
        box.value = "";
        search("");
      }
      leave(event.key);
    },
  });
  return box;
}

/**
 * The heading of a column that sorts by it.
 * @param {string} key
 * @param {string} title
 * @param {string | undefined} hint
 * @param {boolean | null} descending Null unless the list is sorted by this column.
 * @param {() => unknown} onclick
 */
export function heading(key, title, hint, descending, onclick) {
  const breakable = title.split(/(?<=[_/])/).map((word, i) => [i > 0 && h("wbr"), word]);
  return h(
    `div.cell.col-${key}`,
    { role: "columnheader", "aria-sort": descending !== null && (descending ? "descending" : "ascending") },
    h("button.sorter", { type: "button", title: hint, onclick }, breakable),
  );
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
