// @ts-check
// Tasks that never pile up, so that scrolling or typing queues no requests behind a busy explorer.

/**
 * A function that runs `task` one at a time. Calls made during a run share the next one.
 * @param {() => Promise<unknown>} task
 * @param {(error: Error) => void} onError
 */
export function coalesced(task, onError) {
  /** @type {Promise<unknown> | null} */
  let running = null;
  /** @type {Promise<unknown> | null} */
  let next = null;
  /** @returns {Promise<unknown>} */
  const run = () => {
    if (running) {
      next ??= running.then(() => {
        next = null;
        return run();
      });
      return next;
    }
    running = task()
      .catch(onError)
      .finally(() => {
        running = null;
      });
    return running;
  };
  return run;
}
