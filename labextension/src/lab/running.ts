import type { Cell } from "@jupyterlab/cells";
import { NotebookActions, type NotebookPanel } from "@jupyterlab/notebook";

const HAS_MAGIC = /^\s*(?:\w+\s*=\s*)?%%?grad(?:check|watch)\b/m;

/** Runs `earlier` and then `cell`. Its text is not changed: the kernel is told to check it. */
export async function runChecked(panel: NotebookPanel, cell: Cell, earlier: Cell[] = []) {
  const kernel = panel.sessionContext.session?.kernel;
  if (!kernel) throw new Error("This notebook has no kernel.");
  const { model } = cell;
  const lines = ['get_ipython().extension_manager.load_extension("jupyter_gradscope")'];
  if (!HAS_MAGIC.test(model.sharedModel.getSource())) {
    const magics = 'get_ipython().magics_manager.registry["GradscopeMagics"]';
    lines.push(`${magics}.check_next_run(${JSON.stringify(model.id)})`);
  }
  const request = {
    code: lines.join(";"),
    silent: true,
    store_history: false,
    stop_on_error: false,
  };
  const { content } = await kernel.requestExecute(request).done;
  if (content.status === "error") {
    throw new Error(
      `This kernel cannot load jupyter_gradscope (${content.ename}: ${content.evalue}). ` +
        "Install the package in the kernel's environment.",
    );
  }
  if (content.status !== "ok") throw new Error("An earlier cell failed, so this one was not run.");
  await NotebookActions.runCells(panel.content, [...earlier, cell], panel.sessionContext);
}
