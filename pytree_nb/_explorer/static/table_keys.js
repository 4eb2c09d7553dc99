// @ts-check
// The keys of the table.

/** @import { PageRow } from "./messages.js" */
/** @import { Table } from "./table.js" */

/** @typedef {(row: PageRow) => unknown} Command */

/**
 * What a key does to the row under the cursor, if anything.
 * @param {Table} table
 * @param {KeyboardEvent} event
 * @returns {Command | null | undefined}
 */
export function command(table, { key, shiftKey, ctrlKey, metaKey, altKey }) {
  /** @type {Command} */
  const copy = (row) => row.path !== undefined && table.app.copyLeaf(row.path);
  if (altKey) return null;
  if (ctrlKey || metaKey) return { a: () => table.tickAll(), c: copy }[key];
  /** @type {(by: number) => Command} */
  const step = (by) => (row) => (shiftKey ? table.extend(row, by) : table.moveTo(table.cursor + by));
  /** @type {Record<string, Command | null>} */
  const commands = {
    ArrowDown: step(1),
    ArrowUp: step(-1),
    PageDown: step(table.scroller.page),
    PageUp: step(-table.scroller.page),
    Home: step(-Infinity),
    End: step(Infinity),
    ArrowRight: (row) => (row.open === false ? table.fold(row, true) : row.open && table.moveTo(table.cursor + 1)),
    ArrowLeft: (row) => (row.open ? table.fold(row, false) : row.parent >= 0 && table.moveTo(row.parent)),
    Enter: shiftKey
      ? null
      : (row) => (row.path === undefined ? table.fold(row, !row.open) : table.app.openLeaf(row.path)),
    " ": (row) => table.tick([row.id], row.tick !== "true"),
    "*": () => table.foldAll(true),
    "-": () => table.foldAll(false),
    c: copy,
  };
  return commands[key];
}
