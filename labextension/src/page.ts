/** Carries the panel in a saved HTML file, which `jupyter_gradscope/views/page.py` writes. */

import type { Summary } from "./panel/data";
import { mount } from "./panel/mount";

/** Each part is in a pack: JSON, as gzip in base64, in an element that lists its keys. */
async function ask(key: string): Promise<unknown> {
  const pack = document.querySelector(`script[data-keys~="${key}"]`);
  if (!pack) throw new Error("This part of the report is missing from the file.");
  const bytes = Uint8Array.from(atob(pack.textContent), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return ((await new Response(stream).json()) as Record<string, unknown>)[key];
}

// If this fails, as in an old browser, the static report stays.
mount(document.getElementById("panel")!, (await ask("summary")) as Summary, {
  ask,
  isAlone: true,
});
document.getElementById("static")!.hidden = true;
