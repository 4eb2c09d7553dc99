// @ts-check
// Loads the page's modules from their texts. ../assets.py says why, and appends the call to this.

/**
 * An object that renders as the last of `modules` does.
 * @param {[string, string[]][]} modules Names and texts, each after those that it imports. Every
 *   second piece of a text is the name of such a module.
 */
export function pageOf(modules) {
  /** @type {Map<string, string>} */
  const urls = new Map();
  for (const [name, pieces] of modules) {
    const text = pieces.map((piece, i) => (i % 2 ? urls.get(piece) : piece)).join("");
    urls.set(name, URL.createObjectURL(new Blob([text], { type: "text/javascript" })));
  }
  // All are asked for at once, since the browser would find them only one level at a time.
  const loaded = Promise.all([...urls.values()].map((url) => import(url))).finally(() => {
    for (const url of urls.values()) URL.revokeObjectURL(url);
  });
  // The wait is in `render`, for which anywidget sets no time limit.
  return { render: async (/** @type {unknown} */ context) => (await loaded).at(-1).render(context) };
}
