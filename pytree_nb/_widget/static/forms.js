// @ts-check
// The fields of compare, map, save and restore.

/** @import { PageOverview } from "../../_explorer/static/messages.js" */
/** @import { Form, NotebookState } from "./messages.js" */

/** @typedef {{ name: string, label: string, hint?: string, value?: string | null, wide?: boolean, checked?: boolean }} Field */
/**
 * @typedef {object} FormSpec
 * @property {string} title
 * @property {string} letter The key that opens it.
 * @property {"required" | "optional"} [preview]
 * @property {(overview: PageOverview, state: NotebookState) => Field[]} fields
 * @property {(inputs: Record<string, HTMLInputElement>) => Form} read
 */

/** @type {FormSpec[]} */
export const FORMS = [
  {
    title: "Compare",
    letter: "d",
    fields: (overview) => [
      {
        name: "other",
        label: "with",
        hint: `a variable, a checkpoint's path${overview.step === null ? " or store@step" : ", a step or a tag"}`,
        wide: true,
      },
    ],
    read: ({ other }) => ({ kind: "compare", other: other.value }),
  },
  {
    title: "Map",
    letter: "m",
    preview: "required",
    fields: (_, state) => [
      { name: "expression", label: "x →", hint: "an expression of x and path, such as x * 0.5", wide: true },
      { name: "into", label: "into", value: state.into ?? "mapped" },
    ],
    read: ({ expression, into }) => ({ kind: "map", expression: expression.value, into: into.value }),
  },
  {
    title: "Save",
    letter: "s",
    fields: () => [
      { name: "path", label: "to", hint: "model.h5, model.zarr, or a store's folder", wide: true },
      { name: "step", label: "step", hint: "next, in a store" },
    ],
    read: ({ path, step }) => ({ kind: "save", path: path.value, step: step.value }),
  },
  {
    title: "Restore",
    letter: "r",
    preview: "optional",
    fields: (overview, state) => [
      {
        name: "source",
        label: "from",
        hint: "a checkpoint's path, or store@step",
        value: overview.location,
        wide: true,
      },
      { name: "into", label: "into", value: state.into ?? "restored" },
      {
        name: "like",
        label: "keep its structure",
        hint: "If the variable exists, pass it as like=, so that other leaves keep their values",
        checked: true,
      },
    ],
    read: ({ source, into, like }) => ({ kind: "restore", source: source.value, into: into.value, like: like.checked }),
  },
];
