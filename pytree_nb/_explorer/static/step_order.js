// @ts-check
// Which steps the list has, and in what order.

/** @import { StepRow } from "./messages.js" */

/** @typedef {{ column: "step" | "tags" | `metric:${string}`, descending: boolean }} StepSort */

const BADGES = ["best", "latest", "tagged", "non-finite", "nan", "inf", "unreadable", "checkpoint"];

/**
 * @param {StepRow} step
 * @param {string} name
 */
export function metricOf(step, name) {
  return step.metrics.find(([key]) => key === name)?.[1];
}

/**
 * @param {StepRow} step
 * @param {boolean} latest
 */
function wordsOf(step, latest) {
  const odd = step.metrics.some(([, value]) => !Number.isFinite(Number(value)));
  return [
    ...step.tags,
    step.best && "best",
    latest && "latest",
    step.tags.length > 0 && "tagged",
    ...(step.nonfinite || odd ? ["non-finite", "nan", "inf"] : []),
    step.error && "unreadable",
    step.checkpoint && "checkpoint",
  ].flatMap((word) => (word ? [word.toLowerCase()] : []));
}

/**
 * A step's number as one may type it: with commas, as the list prints it, or with underscores.
 * @param {string} word
 */
export function digitsOf(word) {
  return word.trim().replace(/[,_]/g, "");
}

/**
 * The steps that have every word of `query` at the start of their number, or in a tag or a badge.
 * A word that is a whole tag or badge finds only that.
 * @param {StepRow[]} steps
 * @param {string} query
 */
export function searched(steps, query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const own = words.length ? steps.map((step) => wordsOf(step, step === steps.at(-1))) : [];
  const isWhole = words.map((word) => BADGES.includes(word) || own.some((names) => names.includes(word)));
  return steps.filter((step, i) =>
    words.every(
      (word, at) =>
        String(step.step).startsWith(digitsOf(word)) ||
        own[i].some((name) => (isWhole[at] ? name === word : name.includes(word))),
    ),
  );
}

/**
 * Steps with no figure in the column come last either way, and equal ones stay in their order.
 * @param {StepRow[]} steps
 * @param {StepSort} sort
 */
export function sorted(steps, { column, descending }) {
  /** @param {StepRow} step */
  const key = (step) => {
    if (column === "step") return step.step;
    if (column === "tags") return step.best ? 0 : step.tags.length ? 1 : Number.NaN;
    return Number(metricOf(step, column.slice("metric:".length)));
  };
  const keyed = steps.map((step) => ({ step, key: descending ? -key(step) : key(step) }));
  keyed.sort((a, b) => Number(Number.isNaN(a.key)) - Number(Number.isNaN(b.key)) || a.key - b.key || 0);
  return keyed.map(({ step }) => step);
}

/** @param {StepRow} step Whether it is still to be searched for NaN and Inf. */
export function isUnchecked(step) {
  return step.nonfinite === null && !step.error;
}

/**
 * Whether a run has both records and checkpoints.
 * @param {StepRow[]} steps
 */
export function isMixed(steps) {
  return steps.some((step) => step.record) && steps.some((step) => step.checkpoint);
}
