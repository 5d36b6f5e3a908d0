/** What the panel needs from whatever carries it: a widget, or a plain page. */

import type { CellText, Target } from "../editor";

export interface Host {
  /** A part of the report that the summary does not hold. */
  ask(key: string): Promise<unknown>;
  /** Absent where the report's kernel is not at hand. */
  kernel?: Kernel;
  /** Whether the panel is all that the page shows, so that it starts open. */
  isAlone?: boolean;
}

export interface Kernel {
  /** Null where there are no weights to speak of. */
  weights: Weights | null;
  /** False for a check across several cells. */
  canRerun: boolean;
  /** The fix that was applied from this report, or just before it. */
  applied: Applied | null;
  apply(args: { number: number; cell: CellText | null; rewind: boolean }): Promise<Change>;
  undo(args: { cell: CellText | null }): Promise<Change>;
}

export interface Weights {
  spoiled: boolean;
  canRewind: boolean;
  /** What happens to them with a rewind, and without. */
  ifRewound: string;
  ifKept: string;
}

export interface Applied {
  title: string;
  target: Target;
  /** What was done, in sentences. */
  account: string;
}

export interface Change {
  /** The cell's new text. The kernel writes files itself. */
  text: string | null;
  account: string;
  /** Null after an undo. */
  applied: Applied | null;
  /** Whether the change takes effect only when its cell runs again. */
  needsRerun: boolean;
}
