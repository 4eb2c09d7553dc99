// @ts-check
// The browser as a served page: its transport, and its start.

/** @import { Transport } from "../../_explorer/static/transport.js" */

import { App } from "../../_explorer/static/app.js";
import { h } from "../../_explorer/static/dom.js";
import { withBuffer } from "../../_explorer/static/json.js";
import { Address } from "./address.js";

const GONE = "No answer from pytree-nb browse. If it was started again, open the new URL that it printed.";

/**
 * @param {string} route
 * @param {object} message
 */
async function post(route, message) {
  const response = await fetch(route + location.search, { method: "POST", body: JSON.stringify(message) }).catch(
    () => null,
  );
  if (!response?.ok) throw new Error(GONE);
  const { reply, error } = await response.json();
  if (error !== undefined) throw new Error(error);
  return withBuffer(reply);
}

export async function render() {
  const opened = await post("open", {}).catch((error) =>
    document.body.append(h("p", { role: "alert" }, error.message)),
  );
  if (!opened) return;
  /** @type {Transport} */
  const transport = {
    async ask(op, args) {
      const reply = await post("ask", { page: opened.page, op, args });
      if (app.status.message.textContent === GONE) {
        app.status.expire();
        app.table.load();
      }
      return reply;
    },
  };
  const app = new App(transport, opened.first);
  const address = new Address(app);
  document.body.append(app.element);
  app.start({ moved: () => address.write() });
  await address.read();
}
