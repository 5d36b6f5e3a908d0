import { useMemo, useState } from "preact/hooks";
import { useShared } from "../context";
import type { Catalogue } from "../data";
import { growTree, lineage, type Row, rowsOf } from "./tree";

/** The table's rows. A tree opens on its top modules and the selected tensor, or on all matches. */
export function useRows(tensors: number[], catalogue: Catalogue, search: string) {
  const { isByModule, tensor } = useShared().selection;
  const tree = useMemo(
    () => (isByModule ? growTree(tensors, catalogue) : null),
    [isByModule, tensors],
  );
  const opened = useMemo(() => {
    const tops = tree?.children.flatMap((each) => (typeof each === "number" ? [] : each.path));
    const lone = tops?.length === 1 ? tops : [];
    return new Set([...lone, ...lineage(tensor === null ? "" : catalogue.module[tensor])]);
  }, [isByModule, !search]);
  // What the user opened or closed holds until the search changes.
  const [toggled, setToggled] = useState({ search, states: new Map<string, boolean>() });
  const states = toggled.search === search ? toggled.states : undefined;
  const rows = useMemo(
    () =>
      tree
        ? rowsOf(tree, (path) => states?.get(path) ?? (!!search || opened.has(path)))
        : tensors.map((item): Row => ({ item, depth: 0 })),
    [tree, tensors, states, opened],
  );
  const setOpen = (path: string, isOpen: boolean) =>
    setToggled({ search, states: new Map(states).set(path, isOpen) });
  return { rows, setOpen };
}
