// @ts-check
// Which steps the list has, and in what order.

/** @import { StepRow } from "./messages.js" */

/** @typedef {{ column: "step" | "tags" | `metric:${string}`, descending: boolean }} StepSort */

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
    (step.nonfinite || odd) && "non-finite nan inf",
    step.error && "unreadable",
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
 * @param {StepRow[]} steps
 * @param {string} query
 */
export function searched(steps, query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  return steps.filter((step) =>
    words.every(
      (word) =>
        String(step.step).startsWith(digitsOf(word)) ||
        wordsOf(step, step === steps.at(-1)).some((own) => own.includes(word)),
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
