import type { Operations } from "./messages.js";

/** How the page reaches its explorer. A request that is refused rejects with an `Error` for the user to read. */
export interface Transport {
  /** Whether the replies were worked out beforehand, so that other steps and slices cannot be had. */
  readonly frozen?: boolean;
  ask<Op extends keyof Operations>(op: Op, args: Operations[Op]["request"]): Promise<Operations[Op]["reply"]>;
}
