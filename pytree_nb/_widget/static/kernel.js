// @ts-check
// The transport in a notebook. Every view of a widget hears every reply, so each tags its requests.

/** @import { Transport } from "../../_explorer/static/transport.js" */
/** @import { Envelope, NotebookPage, Operations } from "./messages.js" */

/** @typedef {"silent" | "slow" | null} Wait No sign of life, a request that takes long, or neither. */
/** @typedef {{ event: string } | { view: string, id: number, begun?: true, error?: string, result?: object }} Incoming */
/** @typedef {(message: Incoming, buffers?: DataView[]) => void} Listener */
/**
 * What we use of anywidget's model.
 * @typedef {object} Model
 * @property {((name: "_first") => NotebookPage) & ((name: "_still" | "_own_id") => string)} get
 * @property {{ get_model: (id: string) => Promise<any> }} [widget_manager]
 * @property {(message: Envelope) => void} send
 * @property {(event: "msg:custom" | "comm_live_update", listener: Listener) => void} on
 * @property {(event: "msg:custom" | "comm_live_update", listener: Listener) => void} off
 */

const SILENCE_MS = 3000;
const LONG_WORK_MS = 15000;

/**
 * anywidget 0.11 drops every message to a widget that took over 2 s to load, as on a busy page. If it
 * does, this passes them on to the handler of ipywidgets, which it overrides only to wait for the load.
 * @param {Model} model
 */
export async function restoreHearing(model) {
  try {
    const own = await model.widget_manager?.get_model(model.get("_own_id"));
    await own?._handle_comm_msg({ content: { data: {} } }).catch(() => {
      const plain = Object.getPrototypeOf(Object.getPrototypeOf(own))._handle_comm_msg;
      own.comm.on_msg(plain.bind(own));
    });
  } catch {
    // Other front ends, such as marimo, have neither these parts nor the fault.
  }
}

/** @implements {Transport} */
export class Kernel {
  view = Math.random().toString(36).slice(2);
  sent = 0;
  timer = 0;
  /** @type {Map<number, { resolve: (reply: object) => void, reject: (error: Error) => void, begun: boolean }>} */
  waiting = new Map();

  /**
   * @param {Model} model
   * @param {{ onEvent: (event: string) => void, onWait: (state: Wait) => void }} handlers
   */
  constructor(model, { onEvent, onWait }) {
    this.model = model;
    this.onEvent = onEvent;
    this.onWait = onWait;
    model.on("msg:custom", this.receive);
    model.on("comm_live_update", this.doubt);
  }

  /** The kernel has gone or come back. anywidget does not pass on which. */
  doubt = () => this.onEvent("connection");

  /**
   * @template {keyof Operations} Op
   * @param {Op} op
   * @param {Operations[Op]["request"]} args
   * @returns {Promise<Operations[Op]["reply"]>}
   */
  ask(op, args) {
    return new Promise((resolve, reject) => {
      const id = ++this.sent;
      // That a reply is of its declared type is for mypy to check, at the other end.
      this.waiting.set(id, { resolve: /** @type {(reply: object) => void} */ (resolve), reject, begun: false });
      if (this.waiting.size === 1) this.watch();
      try {
        this.model.send({ view: this.view, id, op, args });
      } catch {
        this.onWait("silent");
      }
    });
  }

  /** @type {Listener} */
  receive = (message, buffers) => {
    if ("event" in message) return this.onEvent(message.event);
    const request = message.view === this.view && this.waiting.get(message.id);
    if (!request) return;
    if (message.begun) request.begun = true;
    else {
      this.waiting.delete(message.id);
      if (message.error !== undefined) request.reject(new Error(message.error));
      else request.resolve({ ...message.result, buffer: buffers?.[0] });
    }
    this.onWait(null);
    this.watch();
  };

  watch() {
    clearTimeout(this.timer);
    if (!this.waiting.size) return;
    const begun = [...this.waiting.values()].some((request) => request.begun);
    this.timer = setTimeout(() => this.onWait(begun ? "slow" : "silent"), begun ? LONG_WORK_MS : SILENCE_MS);
  }

  close() {
    clearTimeout(this.timer);
    this.model.off("msg:custom", this.receive);
    this.model.off("comm_live_update", this.doubt);
  }
}
