// @ts-check
// The transport in a report: it looks each reply up in what the file holds.

/** @import { MapRequest, Operations, SeriesRequest, TroubleRequest } from "../../_explorer/static/messages.js" */
/** @import { Moment, Transport } from "../../_explorer/static/transport.js" */
/** @import { Contents } from "./messages.js" */

import { whole } from "../../_explorer/static/format.js";
import { withBuffer } from "../../_explorer/static/json.js";
import { searchFor } from "./path_search.js";
import { StoredRows } from "./stored_rows.js";

/** @typedef {{ [Op in keyof Operations]?: (args: Operations[Op]["request"]) => Operations[Op]["reply"] | undefined }} Answers */

const LEFT_OUT = {
  sides: [],
  views: [],
  detail: "This report has no figures of it at this step. A run's plot may have others.",
};

/**
 * Looks values up by path. A record has its paths without the quotes that the table may give them.
 * @template T
 * @param {[string, T][]} pairs
 */
function byPath(pairs) {
  /** @param {string} path */
  const plain = (path) => path.replaceAll('"', "");
  const [exact, loose] = [new Map(pairs), new Map(pairs.map(([path, value]) => [plain(path), value]))];
  return (/** @type {string} */ path) => exact.get(path) ?? loose.get(plain(path));
}

/**
 * @param {Contents} contents
 * @returns {Transport}
 */
export function storedReplies(contents) {
  const { run } = contents;
  const rows = new StoredRows(contents);
  const inTable = byPath(contents.leaves.map((leaf) => [leaf.path, leaf]));
  /** @type {Moment | null} */
  let pinned = null;
  /** @param {string} path No other step's figures are given for the pinned one. */
  const leafAt = (path) => {
    const { step, other } = contents.first.overview;
    if (pinned === null) return inTable(path);
    const moments = contents.verdicts.find(({ second }) => second === pinned?.second)?.moments ?? [];
    const own = moments.find((moment) => moment.step === pinned?.step && moment.leaf.path === path)?.leaf;
    return own ?? (pinned.step === step && !other ? inTable(path) : undefined);
  };
  const seriesAt = [run?.first, run?.second].map((own) => byPath(own?.series ?? []));
  /** @param {TroubleRequest} request */
  const mapsOf = ({ recorded, second = false }) => {
    const own = run?.maps.filter((map) => map.second === second) ?? [];
    const wanted = own.filter(({ slice }) => slice.recorded === recorded);
    return wanted.length ? wanted : own;
  };
  /** @param {MapRequest} request */
  const map = (request) => {
    const { figure, version } = request;
    const { slice } = mapsOf(request).find((own) => own.figure === figure) ?? mapsOf(request)[0];
    return withBuffer(version === slice.version ? { ...slice, steps: [], paths: [], moments: [] } : slice);
  };
  /** @param {SeriesRequest} request */
  const series = ({ path, after, second }) => {
    const points = seriesAt[second ? 1 : 0](path) ?? [];
    const step = (second ? run?.second : run?.first)?.steps.steps.at(-1)?.step ?? 0;
    const all = points.at(-1)?.step === step ? points : [...points, { step }];
    return { points: after === null ? all : [], more: false, outdated: false };
  };
  /** @type {Answers} */
  const answers = {
    rows: (request) => rows.page(request),
    treemap: (request) => rows.treemap(request),
    about: () => contents.about,
    leaf: ({ path }) => leafAt(path)?.pane ?? { ...LEFT_OUT, place: pinned ? `step ${whole(pinned.step)}` : undefined },
    tile: ({ path }) => {
      const tile = leafAt(path)?.tile;
      return tile ? withBuffer(tile) : undefined;
    },
    check: () => ({ changed: false }),
    steps: ({ second }) => (second ? run?.second : run?.first)?.steps,
    series,
    map,
    mapSearch: ({ query, ...which }) => {
      const paths = [...new Set(mapsOf(which).flatMap(({ slice }) => slice.paths))];
      return { paths: paths.filter(searchFor(query, paths, rows.unquoted).takes) };
    },
    trouble: (request) => mapsOf(request)[0],
  };
  return {
    frozen: true,
    pin(moment) {
      pinned = moment;
    },
    async ask(op, args) {
      const reply = answers[op]?.(args);
      if (reply) return reply;
      throw new Error(
        `This report has the table of ${contents.first.overview.title} alone, and cannot read its source.`,
      );
    },
  };
}
