/** The rows of the table of tensors: a plain list, or a tree of their modules. */

import type { Catalogue } from "../data";

export interface Module {
  /** As in `Catalogue.module`. */
  path: string;
  /** The part of the path below the row above it. */
  label: string;
  /** Every tensor in it, at any depth, in the table's order. */
  tensors: number[];
  children: (Module | number)[];
}

export interface Row {
  item: Module | number;
  depth: number;
  isOpen?: boolean;
}

/** What tells a row from the others: a module's path, or a tensor's position. */
export const keyOf = ({ item }: Row) => (typeof item === "number" ? item : item.path);

/** `a.b/c` lies in `a`, `a.b` and `a.b/c`. */
export const lineage = (path: string) =>
  [...path.matchAll(/[^./]+/g)].map((part) => path.slice(0, part.index + part[0].length));

/** A module takes the place of the first of its tensors, so any sorting carries over. */
export function growTree(tensors: number[], catalogue: Catalogue): Module {
  const root: Module = { path: "", label: "", tensors, children: [] };
  const modules = new Map<string, Module>();
  for (const tensor of tensors) {
    let parent = root;
    for (const path of lineage(catalogue.module[tensor])) {
      let module = modules.get(path);
      if (!module) {
        module = { path, label: "", tensors: [], children: [] };
        modules.set(path, module);
        parent.children.push(module);
      }
      module.tensors.push(tensor);
      parent = module;
    }
    parent.children.push(tensor);
  }
  return shortened(root);
}

/** A module that holds only another shares its row, as in `encoder.layers`. */
function shortened(parent: Module): Module {
  const children = parent.children.map((child) => {
    if (typeof child === "number") return child;
    let module = child;
    while (module.children.length === 1 && typeof module.children[0] !== "number") {
      module = module.children[0];
    }
    const label = module.path.slice(parent.path.length).replace(/^[./]/, "");
    return shortened({ ...module, label });
  });
  return { ...parent, children };
}

export function rowsOf(parent: Module, opens: (path: string) => boolean, depth = 0): Row[] {
  return parent.children.flatMap((item): Row[] => {
    if (typeof item === "number") return [{ item, depth }];
    const isOpen = opens(item.path);
    return [{ item, depth, isOpen }, ...(isOpen ? rowsOf(item, opens, depth + 1) : [])];
  });
}
