// @ts-check
// The rows of a run's map: the same part of each repeated layer together, and labels that fit.

/** @typedef {{ name: string, start: number, stop: number }} Band */

const LABEL = 13; // pixels

/**
 * A path cut so that every second piece numbers a layer: `h.3.ln_1` at the 3, and `layers_3/Dense_1` too.
 * @param {string} path
 */
function piecesOf(path) {
  const pieces = path.split(/(?<=^|[./"])(\d+)(?=$|[./"])/);
  return pieces.length > 1 ? pieces : (/^(.*?_)(\d+)($|[./].*)/s.exec(path)?.slice(1) ?? pieces);
}

/** @param {string[]} names */
function commonStart(names) {
  const parts = names.map((name) => name.split(/(?<=[./])/));
  const differs = parts[0].findIndex((part, i) => parts.some((own) => own[i] !== part));
  return parts[0].slice(0, differs < 0 ? undefined : differs).join("");
}

/** @param {string} name */
function topKey(name) {
  return name.slice(0, name.indexOf("/") + 1);
}

export class MapRows {
  /** @type {Band[]} Each has the paths that differ only in their numbers. */
  families = [];

  /**
   * @param {string[]} paths
   * @param {Set<string> | null} chosen
   */
  constructor(paths, chosen) {
    /** @type {Map<string, { row: number, numbers: number[] }[]>} */
    const families = new Map();
    for (const [row, path] of paths.entries()) {
      if (chosen && !chosen.has(path)) continue;
      const pieces = piecesOf(path);
      const name = pieces.map((piece, i) => (i % 2 ? "*" : piece)).join("");
      if (!families.has(name)) families.set(name, []);
      families.get(name)?.push({ row, numbers: pieces.filter((_, i) => i % 2).map(Number) });
    }
    /** @type {number[]} */
    const order = [];
    for (const [name, members] of families) {
      members.sort((a, b) => a.numbers.map((n, i) => n - b.numbers[i]).find(Boolean) ?? 0);
      const start = order.length;
      for (const { row } of members) order.push(row);
      this.families.push({ name: members.length > 1 ? name : paths[members[0].row], start, stop: order.length });
    }
    this.order = Int32Array.from(order);
    this.paths = order.map((row) => paths[row]);
    /** What all labels start with, and so leave out. */
    this.prefix = this.families.length > 1 ? commonStart(this.families.map(({ name }) => name)).split("*")[0] : "";
  }

  /**
   * The finest bands among some rows that each have room for a label.
   * @param {number} top
   * @param {number} rows
   * @param {number} perRow In pixels.
   * @returns {Band[]}
   */
  bands(top, rows, perRow) {
    if (perRow >= LABEL)
      return this.paths.slice(top, top + rows).map((name, i) => ({ name, start: top + i, stop: top + i + 1 }));
    /** @type {(Band & { names: string[] })[]} */
    const found = [];
    /** @param {Band} band */
    const fits = ({ start, stop }) => (stop - start) * perRow >= LABEL;
    for (const { name, start, stop } of this.families) {
      const band = { name, names: [name], start: Math.max(start, top), stop: Math.min(stop, top + rows) };
      const last = found.at(-1);
      if (band.start >= band.stop) continue;
      // Thin families share a label, as far as they lie below the same top-level key.
      if (last && !fits(last) && !fits(band) && topKey(last.name) === topKey(name)) last.names.push(name);
      else found.push(band);
      found[found.length - 1].stop = band.stop;
    }
    return found.map(({ names, name, start, stop }) => {
      const shared = commonStart(names);
      const own = names.map((x) => x.slice(shared.length).split(/[./]/)[0]);
      const text =
        names.length > 1
          ? `${shared}{${[...new Set(own)].slice(0, 3).join(",")}${new Set(own).size > 3 ? ",…" : ""}}`
          : name;
      return { name: fits({ name, start, stop }) ? text : "", start, stop };
    });
  }
}
