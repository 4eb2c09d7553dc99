import type { Operations } from "./messages.js";

/** A step of the run, or of the `second` one. */
export interface Moment {
  step: number;
  second: boolean;
}

/** How the page reaches its explorer. A request that is refused rejects with an `Error` for the user to read. */
export interface Transport {
  /** Whether the replies were worked out beforehand, so that other steps and slices cannot be had. */
  readonly frozen?: boolean;
  /** In a report, makes the replies about leaves be of this step, where it has them. */
  pin?(moment: Moment | null): void;
  ask<Op extends keyof Operations>(op: Op, args: Operations[Op]["request"]): Promise<Operations[Op]["reply"]>;
}
