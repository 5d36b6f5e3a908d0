import { greatest, least } from "d3-array";
import { useState } from "preact/hooks";
import { Chart } from "./charts/Chart";
import { drawFlow, FLOW_HEIGHT } from "./charts/flow";
import { usePart, useShared } from "./context";
import type { Catalogue, Columns } from "./data";
import { isSpoiled, real, SIGNS } from "./format";
import { moveWithKeys } from "./keys";
import { Waiting } from "./pieces";
import { TensorDetail } from "./tensors/TensorDetail";

export function Flow() {
  const { step } = useShared().selection;
  const [catalogue, columns] = [usePart("tensors"), usePart(`step/${step}`)];
  return (
    <>
      <Waiting on={[catalogue, columns]} />
      {catalogue.part && columns.part && <Path catalogue={catalogue.part} columns={columns.part} />}
      <TensorDetail hint="Select a point to see the histograms of its gradient and its value." />
    </>
  );
}

function Path({ catalogue, columns }: { catalogue: Catalogue; columns: Columns }) {
  const { summary, selection, select } = useShared();
  const holder = catalogue.paths.findIndex((path) => path.includes(selection.tensor ?? -1));
  const [series, setSeries] = useState(
    holder < 0
      ? Math.max(
          catalogue.paths.findIndex((path) => path.length),
          0,
        )
      : holder,
  );
  const path = catalogue.paths[series];
  const choose = (tensor: number) => select({ tensor });
  const finding = summary.findings.at(selection.finding);
  const flagged =
    finding && finding.result !== null
      ? { ...finding, tensor: finding.result, label: `${SIGNS[finding.severity]} ${finding.op}` }
      : undefined;
  const at = path.indexOf(selection.tensor ?? -1);
  return (
    <>
      <div class="gsp-tools">
        {summary.series.length > 1 && (
          <select
            aria-label="Gradient call"
            value={series}
            onChange={(event) => setSeries(event.currentTarget.selectedIndex)}
          >
            {summary.series.map(({ call, place }, index) => (
              <option value={index} disabled={!catalogue.paths[index].length}>
                {call} ({place})
              </option>
            ))}
          </select>
        )}
        {landmarks(path, columns).map(([label, tensor]) => (
          <button class="gsp-chip" title={catalogue.name[tensor]} onClick={() => choose(tensor)}>
            {label}: <code>{catalogue.op[tensor]}</code>
            {typeof columns.gain[tensor] === "number" && ` ×${real(columns.gain[tensor])}`}
          </button>
        ))}
      </div>
      <Chart
        label="The gradient along the backward path. The arrow keys select a tensor."
        height={FLOW_HEIGHT}
        draw={(width) =>
          drawFlow(width, { path, catalogue, columns, selected: selection.tensor, flagged, choose })
        }
        onKeyDown={moveWithKeys(at, path.length, (to) => choose(path[to]))}
      />
      <p class="gsp-legend">
        <span>The gradient flows from the loss, on the left.</span>
        <span>
          <i class="gsp-positive">●</i> result of an op
        </span>
        <span>
          <i class="gsp-healthy">■</i> parameter or input
        </span>
        <span>
          <i class="gsp-negative">↕</i> the op changes it tenfold or more
        </span>
      </p>
    </>
  );
}

/** The ops worth a look: where the gradient breaks, grows most and shrinks most. */
function landmarks(path: number[], { gain, gradient }: Columns) {
  const measured = path.filter((tensor) => typeof gain[tensor] === "number");
  const gainOf = (tensor: number) => Number(gain[tensor]);
  const found: [string, number | undefined][] = [
    [
      "Breaks first",
      path.find((tensor) => isSpoiled(gain[tensor]) && !isSpoiled(gradient[tensor])),
    ],
    [
      "Amplifies most",
      greatest(
        measured.filter((tensor) => gainOf(tensor) > 1),
        gainOf,
      ),
    ],
    [
      "Shrinks most",
      least(
        measured.filter((tensor) => gainOf(tensor) < 1),
        gainOf,
      ),
    ],
  ];
  return found.filter((each): each is [string, number] => each[1] !== undefined);
}
