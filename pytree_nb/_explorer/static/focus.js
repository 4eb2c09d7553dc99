// @ts-check
// The keyboard stays with the browser: no key in it is a command to the page around it.

const SUPPRESS = "data-lm-suppress-shortcuts";
const CONTROLS = "button, input, select, [tabindex]";

/**
 * Whether a key is one of those that save the notebook or run its cell. In a field, Enter is for its form.
 * @param {KeyboardEvent} event
 */
function isForNotebook({ key, shiftKey, ctrlKey, metaKey, altKey, target }) {
  if (key.toLowerCase() === "s" && (ctrlKey || metaKey)) return true;
  return key === "Enter" && (shiftKey || ctrlKey || metaKey || altKey) && !(target instanceof HTMLInputElement);
}

/** @param {Element} control */
function isUsable(control) {
  return control.getClientRects().length > 0 && !control.matches(":disabled");
}

/** @param {Element} control */
function nameOf(control) {
  return `${control.tagName} ${control.getAttribute("aria-label") ?? control.textContent}`;
}

/**
 * What has the focus, as seen from `element`. Of a shadow DOM, the document would give only the host.
 * @param {Element} element
 */
function activeNear(element) {
  const tree = element.getRootNode();
  return (tree instanceof ShadowRoot && tree.activeElement) || document.activeElement;
}

/**
 * Keep the keys that are pressed anywhere in `root`. Gives a function that stops.
 *
 * JupyterLab's shortcuts match whatever has the focus, unless that very element is marked. They may
 * be looked up as the key passes the document on its way down, so the mark is set from the window.
 * @param {HTMLElement} root
 */
export function guardKeys(root) {
  /** @param {KeyboardEvent} event */
  const mark = (event) => {
    const [target] = event.composedPath();
    if (target instanceof Element && root.contains(target)) target.toggleAttribute(SUPPRESS, !isForNotebook(event));
  };
  window.addEventListener("keydown", mark, true);
  root.addEventListener("keydown", (event) => isForNotebook(event) || event.stopPropagation());
  root.tabIndex = -1; // else a click on plain text would give the focus to the cell
  return () => window.removeEventListener("keydown", mark, true);
}

/**
 * When the focused control is redrawn, focus its successor; when it goes, focus `fallback`.
 * Gives a function that stops.
 * @param {HTMLElement} root
 * @param {HTMLElement} fallback
 */
export function keepFocus(root, fallback) {
  /** @type {Element | null} */
  let focused = null;
  const look = () => {
    const [old, active] = [focused, activeNear(root)];
    // Asking whether a control is in sight lays the page out, which is too slow for every change.
    if (old === null || (old === active && !old.closest("[hidden], :disabled"))) return;
    focused = null;
    if (isUsable(old) || (active !== old && active !== document.body)) return; // the user has moved on
    const successor = [...root.querySelectorAll(CONTROLS)].find((x) => nameOf(x) === nameOf(old) && isUsable(x));
    (successor instanceof HTMLElement ? successor : fallback).focus({ preventScroll: true });
  };
  root.addEventListener("focusin", ({ target }) => {
    focused = target instanceof Element ? target : null;
  });
  // The script that removes a control must first have put the next one in.
  root.addEventListener("focusout", () => queueMicrotask(look));
  const changes = new MutationObserver(look);
  changes.observe(root, { subtree: true, childList: true, attributeFilter: ["hidden", "disabled"] });
  return () => changes.disconnect();
}
