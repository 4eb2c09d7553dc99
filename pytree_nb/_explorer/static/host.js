// @ts-check
// The page that the browser sits in: its clipboard and its theme.

import { h, penOf } from "./dom.js";
import { brightness } from "./paint.js";

/** @param {string} text */
export async function copyText(text) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // A notebook served over plain HTTP, or in a frame, has no clipboard API.
    let focused = document.activeElement;
    while (focused?.shadowRoot?.activeElement) focused = focused.shadowRoot.activeElement;
    const area = h("textarea", { style: { position: "fixed", opacity: "0" } }, text);
    document.body.append(area);
    area.select();
    const copied = document.execCommand("copy");
    area.remove();
    if (focused instanceof HTMLElement) focused.focus();
    if (!copied) throw new Error(`The browser refused to copy: ${text}`);
  }
}

/**
 * Calls `changed(dark)` now and whenever the page switches theme. Gives a function that stops.
 * @param {HTMLElement} element
 * @param {(dark: boolean) => void} changed
 */
export function watchTheme(element, changed) {
  const probe = penOf(h("canvas", { width: 1, height: 1 }), { willReadFrequently: true });
  const look = () => {
    if (!element.isConnected) return;
    // Where the page names no colours, our own dark scheme would keep the background dark for good.
    element.style.colorScheme = "inherit";
    probe.fillStyle = getComputedStyle(element).backgroundColor;
    element.style.colorScheme = "";
    probe.fillRect(0, 0, 1, 1);
    changed(brightness(probe.getImageData(0, 0, 1, 1).data) < 128);
  };
  const mutations = new MutationObserver(look);
  for (const host of [document.body, document.documentElement]) mutations.observe(host, { attributes: true });
  const attached = new ResizeObserver(look);
  attached.observe(element);
  // JupyterLab may mark the body before the theme's style sheet has loaded.
  document.addEventListener("load", look, true);
  const system = matchMedia("(prefers-color-scheme: dark)");
  system.addEventListener("change", look);
  return () => {
    mutations.disconnect();
    attached.disconnect();
    system.removeEventListener("change", look);
    document.removeEventListener("load", look, true);
  };
}
