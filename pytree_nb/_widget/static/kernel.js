// Requests to the kernel. Every view of a widget hears every reply, so each tags its own.

const SILENCE_MS = 3000;
const LONG_WORK_MS = 15000;

class Kernel {
  /** `onWait` gets "silent" (no sign of life), "slow" (a request is taking long) or null. */
  constructor(model, { onEvent, onWait }) {
    Object.assign(this, { model, onEvent, onWait });
    this.view = Math.random().toString(36).slice(2);
    this.sent = 0;
    this.waiting = new Map();
    this.listener = (message, buffers) => this.receive(message, buffers);
    model.on("msg:custom", this.listener);
  }

  ask(op, args = {}) {
    return new Promise((resolve, reject) => {
      const id = ++this.sent;
      this.waiting.set(id, { resolve, reject, begun: false });
      if (this.waiting.size === 1) this.watch();
      try {
        this.model.send({ view: this.view, id, op, args });
      } catch {
        this.onWait("silent");
      }
    });
  }

  receive(message, buffers) {
    if (message.event) return this.onEvent(message.event);
    const request = message.view === this.view && this.waiting.get(message.id);
    if (!request) return;
    if (message.begun) request.begun = true;
    else {
      this.waiting.delete(message.id);
      if ("error" in message) request.reject(new Error(message.error));
      else request.resolve({ ...message.result, buffers });
    }
    this.onWait(null);
    this.watch();
  }

  watch() {
    clearTimeout(this.timer);
    if (!this.waiting.size) return;
    const begun = [...this.waiting.values()].some((request) => request.begun);
    this.timer = setTimeout(() => this.onWait(begun ? "slow" : "silent"), begun ? LONG_WORK_MS : SILENCE_MS);
  }

  close() {
    clearTimeout(this.timer);
    this.model.off("msg:custom", this.listener);
  }
}

/**
 * Runs `task` one at a time: calls made during a run share the next one. So scrolling or typing
 * never queues up requests behind a busy kernel.
 */
function coalesced(task, onError) {
  let running = null;
  let next = null;
  const run = () => {
    if (running) return (next ??= running.then(() => ((next = null), run())));
    return (running = task()
      .catch(onError)
      .finally(() => (running = null)));
  };
  return run;
}
