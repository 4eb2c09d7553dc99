// @ts-check
// The rows of a run's map: the same part of each repeated layer together, and labels that fit.

/** @typedef {{ name: string, start: number, stop: number }} Band */

const LABEL = 13; // pixels

/** @param {string} path */
function numbersIn(path) {
  return (path.match(/(?<=^|[./_"])\d+(?=$|[./_"])/g) ?? []).map(Number);
}

/** @param {string[]} names */
function commonStart(names) {
  const parts = names.map((name) => name.split(/(?<=[./])/));
  const differs = parts[0].findIndex((part, i) => parts.some((own) => own[i] !== part));
  return parts[0].slice(0, differs < 0 ? undefined : differs).join("");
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
      const name = path.replace(/(?<=^|[./_"])\d+(?=$|[./_"])/g, "*");
      if (!families.has(name)) families.set(name, []);
      families.get(name)?.push({ row, numbers: numbersIn(path) });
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
      if (!last || fits(last) || fits(band) || last.name.split("/")[0] !== name.split("/")[0]) {
        if (last && !fits(last) && !fits(band) && !name.includes("/")) last.names.push(name);
        else found.push(band);
      } else last.names.push(name);
      found[found.length - 1].stop = band.stop;
    }
    return found.map(({ names, name, start, stop }) => {
      const text = names.length > 1 ? `${commonStart(names)}…` : name;
      return { name: fits({ name, start, stop }) ? text : "", start, stop };
    });
  }
}
