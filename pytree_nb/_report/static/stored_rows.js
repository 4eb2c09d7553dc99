// @ts-check
// Folding, searching and sorting the rows that a report holds.

/** @import { Listing, RowsReply, PageRow, RowsRequest, TreemapRequest } from "../../_explorer/static/messages.js" */
/** @import { Contents } from "./messages.js" */

import { searchFor } from "./path_search.js";

/** @param {Listing} listing */
function isNarrowed({ broken, query }) {
  return broken || query.trim() !== "";
}

export class StoredRows {
  signature = "";
  /** @type {PageRow[]} */
  listed = [];
  /** @type {string | null} Why the last search could not be made. */
  problem = null;

  /** @param {Contents} contents */
  constructor(contents) {
    this.contents = contents;
    const { rows } = contents;
    this.leaves = [...rows.keys()].filter((i) => rows[i].path !== undefined);
    this.paths = this.leaves.map((i) => rows[i].path ?? "");
    this.unquoted = new Map(contents.unquoted);
    /** @type {Map<number, number[]>} */
    this.children = new Map([-1, ...rows.keys()].map((i) => [i, []]));
    for (const [i, { parent }] of rows.entries()) this.children.get(parent)?.push(i);
  }

  /**
   * Those with no figure come last either way.
   * @param {number[]} places
   * @param {string | null} column
   * @param {boolean} descending
   */
  sorted(places, column, descending) {
    if (column === null) return places;
    const ranks = this.contents.ranks[column];
    /** @param {number} i */
    const key = (i) => (ranks[i] === null ? ranks.length : descending ? -ranks[i] : ranks[i]);
    return places.toSorted((a, b) => key(a) - key(b));
  }

  /** @param {Listing} listing */
  tree({ sort, descending, base, folds }) {
    const [{ rows }, unfolded] = [this.contents, new Set(this.contents.unfolded)];
    /** @type {PageRow[]} */
    const listed = [];
    /** @type {(above: number, parent: number) => void} */
    const add = (above, parent) => {
      for (const i of this.sorted(this.children.get(above) ?? [], sort, descending)) {
        const row = rows[i];
        const open = row.open && (folds[row.id] ?? (base === "auto" ? unfolded.has(row.id) : base === "open"));
        listed.push({ ...row, parent, open });
        if (open) add(i, listed.length - 1);
      }
    };
    add(-1, -1);
    return listed;
  }

  /** @param {Listing} listing */
  list({ query, broken, sort, descending }) {
    const [{ rows }, { takes, problem }] = [this.contents, searchFor(query, this.paths, this.unquoted)];
    this.problem = problem;
    const found = this.leaves.filter((i, at) => takes(this.paths[at]) && (!broken || rows[i].nan + rows[i].inf > 0));
    return this.sorted(found, sort === "name" ? "path" : sort, descending).map((i) => {
      const { path } = rows[i];
      return { ...rows[i], id: `=${path}`, name: path || "(root)", depth: 0, parent: -1 };
    });
  }

  /**
   * What a search finds is a list, since a group's figures are those of all its leaves.
   * @param {RowsRequest} request
   * @returns {RowsReply}
   */
  page({ listing, start, count, find }) {
    const { first } = this.contents;
    const narrowed = isNarrowed(listing);
    if (JSON.stringify(listing) !== this.signature)
      this.listed = narrowed || listing.flat ? this.list(listing) : this.tree(listing);
    this.signature = JSON.stringify(listing);
    const { listed } = this;
    const [from, found] = [
      Math.max(0, Math.min(start, listed.length - count)),
      listed.findIndex(({ id }) => id === find),
    ];
    const problem = narrowed ? this.problem : null;
    const size = listed.reduce((sum, row) => sum + row.size, 0);
    return {
      ...first,
      rows: listed.slice(from, from + count),
      start: from,
      total: listed.length,
      found: found < 0 ? null : found,
      matched: narrowed ? { ...first.matched, count: listed.length, size } : first.matched,
      note: problem, // the status line shows in every view
      problem: listed.length ? null : (problem ?? first.problem ?? "No leaf matches."),
    };
  }

  /** @param {TreemapRequest} request */
  treemap({ listing, weight }) {
    if (!isNarrowed(listing)) return this.contents.treemaps[weight];
    const found = this.list({ ...listing, sort: weight, descending: true }).filter((row) => row[weight] > 0);
    const blocks = found.map((sums) => ({
      name: sums.name,
      path: sums.path,
      joint: "",
      parent: 0,
      weight: sums[weight],
      sums,
    }));
    const whole = blocks.reduce((sum, block) => sum + block.weight, 0);
    return { blocks: whole ? [{ name: "", joint: "", parent: -1, weight: whole }, ...blocks] : [] };
  }
}
