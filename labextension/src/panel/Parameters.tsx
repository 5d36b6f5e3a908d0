/** A watch's record of each parameter: its gradient's norm and its update's size at every step. */

import { greatest, range } from "d3-array";
import { useId, useLayoutEffect, useRef, useState } from "preact/hooks";
import { Chart } from "./charts/Chart";
import { COURSE_HEIGHT, drawCourse } from "./charts/course";
import { usePart, useShared } from "./context";
import type { ParameterList, Trend } from "./data";
import { count, whole } from "./format";
import { moveWithKeys } from "./keys";
import { Figure, Waiting } from "./pieces";
import { matches, rank } from "./tensors/ordering";

const FIGURES = [
  ["norm", "Gradient norm"],
  ["update", "Update size"],
] as const;

export function Parameters() {
  const loading = usePart("parameters");
  return loading.part ? <List list={loading.part} /> : <Waiting on={[loading]} />;
}

function List({ list: { parameters } }: { list: ParameterList }) {
  const { selection, select } = useShared();
  const id = useId();
  const [search, setSearch] = useState("");
  const all = range(parameters.length);
  const shown = all.filter((at) => matches(search, parameters[at].name));
  const chosen = selection.parameter ?? greatest(all, (at) => rank(parameters[at].norm.peak))!;
  const choose = (parameter: number) => select({ parameter });

  const scroller = useRef<HTMLDivElement>(null);
  useLayoutEffect(() => {
    const rows = scroller.current!;
    const row = rows.querySelector<HTMLElement>("[aria-selected=true]");
    if (!row) return;
    const lowest = row.offsetTop + row.offsetHeight - rows.clientHeight;
    rows.scrollTo(0, Math.min(row.offsetTop, Math.max(rows.scrollTop, lowest)));
  }, [chosen]);

  return (
    <>
      <div class="gsp-tools">
        <input
          type="search"
          aria-label="Search parameters"
          placeholder="Search by name"
          value={search}
          onInput={(event) => setSearch(event.currentTarget.value)}
        />
        <span class="gsp-quiet" role="status">
          {search && `${whole(shown.length)} of `}
          {count(parameters.length, "parameter")}
        </span>
      </div>
      <div class="gsp-table gsp-parameters" role="grid" aria-label="Parameters">
        <div role="row">
          <span role="columnheader" data-column="name">
            Parameter
          </span>
          {FIGURES.map(([figure, label]) =>
            Object.entries({ trend: label, peak: "peak", last: "last" }).map(([column, text]) => (
              <span role="columnheader" data-column={column} data-figure={figure}>
                {text}
              </span>
            )),
          )}
        </div>
        <div
          ref={scroller}
          role="rowgroup"
          tabIndex={0}
          aria-activedescendant={`${id}-${chosen}`}
          onKeyDown={moveWithKeys(shown.indexOf(chosen), shown.length, (to) => choose(shown[to]))}
        >
          {shown.map((at) => (
            <div
              key={at}
              id={`${id}-${at}`}
              role="row"
              aria-selected={at === chosen}
              onClick={() => choose(at)}
            >
              <span role="gridcell" data-column="name" title={parameters[at].name}>
                <code>{parameters[at].name}</code>
              </span>
              {FIGURES.map(([figure]) => (
                <TrendCells figure={figure} trend={parameters[at][figure]} />
              ))}
            </div>
          ))}
          {!shown.length && <p class="gsp-hint">No parameter matches.</p>}
        </div>
      </div>
      <Curves index={chosen} />
    </>
  );
}

function TrendCells({ figure, trend }: { figure: string; trend: Trend }) {
  const marks = [...trend.line];
  const x = (at: number) => 2 + (96 * at) / Math.max(marks.length - 1, 1);
  const line = marks.flatMap((mark, at) => (mark === "!" ? [] : `${x(at)} ${19 - 1.8 * +mark}h0`));
  const broken = marks.map((mark, at) => (mark === "!" ? `M${x(at)} 2v17` : ""));
  return (
    <>
      <span role="gridcell" data-column="trend" data-figure={figure}>
        <svg class="gsp-spark" viewBox="0 0 100 21" preserveAspectRatio="none" aria-hidden="true">
          {line.length > 0 && <path class="gsp-series gsp-series-0" d={`M${line.join("L")}`} />}
          <path class="gsp-mark-broken" d={broken.join("")} />
        </svg>
      </span>
      {(["peak", "last"] as const).map((column) => (
        <span role="gridcell" data-column={column} data-figure={figure}>
          <Figure value={trend[column]} />
        </span>
      ))}
    </>
  );
}

function Curves({ index }: { index: number }) {
  const { summary } = useShared();
  const loading = usePart(`parameter/${index}`);
  const parameter = loading.part;
  if (!parameter) return <Waiting on={[loading]} />;
  return (
    <section class="gsp-tensor" aria-label="Selected parameter" aria-busy={!loading.isCurrent}>
      <h4>
        <code>{parameter.name}</code>
      </h4>
      <Waiting on={[loading]} />
      <div class="gsp-pair">
        {FIGURES.map(([figure, label]) => (
          <figure>
            <figcaption>
              <b>{label}</b>
            </figcaption>
            {parameter[figure].steps.length ? (
              <Chart
                label={`${label} over the steps`}
                height={COURSE_HEIGHT}
                draw={(width) =>
                  drawCourse(width, { summary, lines: [{ name: label, ...parameter[figure] }] })
                }
              />
            ) : (
              <p class="gsp-hint">None was seen.</p>
            )}
          </figure>
        ))}
      </div>
    </section>
  );
}
