// The module tree's state, independent of the DOM: its rows, collapsed repeats, severities and search results.

const MIN_REPEAT_COUNT = 3; // consecutive siblings with the same structure that form a repeat group
const MIN_COLLAPSED_REPEAT_COUNT = 9; // groups of this size or larger start collapsed
const MAX_INITIAL_ROWS = 28;
const SEVERITIES = ["info", "warning", "error"];

// A row's ID is its node's path, or for a repeat group's toggle its first node's path and this suffix. In a search the
// IDs have a prefix, because the rows have other defaults.
const GROUP_ID_SUFFIX = "*";
export const SEARCH_ID_PREFIX = "/";

export const getHigherSeverity = (a, b) => (SEVERITIES.indexOf(b) > SEVERITIES.indexOf(a) ? b : a);

/** Yield `node`, if any, and then its ancestors up to the root. */
export function* walkToRoot(node) {
  for (let current = node; current; current = current.parent) yield current;
}

/** Split `siblings` into groups of consecutive repeats. A node that is not repeated forms a group of one. */
function groupRepeats(siblings) {
  // Only numbered siblings are repeats: query, key and value have the same structure but different roles.
  const isNumbered = (node) => /\d$/.test(node.key);
  const groups = [];
  for (const node of siblings) {
    const group = groups.at(-1);
    if (group?.[0].structureId === node.structureId && isNumbered(node) && isNumbered(group[0])) group.push(node);
    else groups.push([node]);
  }
  return groups;
}

/** Return the paths to expand by default: whole levels up to MAX_INITIAL_ROWS, and of repeats only the first. */
function selectInitialPaths(root) {
  const paths = new Set();
  let rowCount = 1;
  for (let level = [root]; level.length;) {
    const groups = level.flatMap((node) => node.groups);
    // A collapsed group takes two rows: its first node and its toggle.
    rowCount += groups.reduce((sum, group) => sum + (group.length < MIN_COLLAPSED_REPEAT_COUNT ? group.length : 2), 0);
    if (rowCount > MAX_INITIAL_ROWS && level[0] !== root) break;
    for (const node of level) paths.add(node.path);
    level = groups.map((group) => group[0]);
  }
  return paths;
}

/** Return a group's entries. A collapsed group shows its first node and any with a finding, label or selection. */
function getGroupEntries(group, selectionPath, overrides, idPrefix) {
  if (group.length < MIN_REPEAT_COUNT) return group.map((node) => ({ node }));
  const id = idPrefix + group[0].path + GROUP_ID_SUFFIX;
  const defaultExpanded = group.length < MIN_COLLAPSED_REPEAT_COUNT;
  const isExpanded = overrides.get(id) ?? defaultExpanded;
  const visibleNodes = group.filter(
    (node, index) => isExpanded || index === 0 || node.severity || node.containsLabel || selectionPath.has(node),
  );
  return [
    ...visibleNodes.map((node) => ({ node })),
    { id, group, isExpanded, defaultExpanded, hiddenCount: group.length - visibleNodes.length },
  ];
}

export class TreeState {
  findings = [];

  /** Index and annotate the tree from the API in place. */
  setRoot(root) {
    const structureIds = new Map();
    this.root = root;
    this.nodes = new Map();
    const visitNode = (node, parent) => {
      node.parent = parent;
      node.key = parent ? node.path.slice(parent.path ? parent.path.length + 1 : 0) : "model";
      node.children ??= [];
      this.nodes.set(node.path, node);
      for (const child of node.children) visitNode(child, node);
      node.containsLabel = !!node.label || node.children.some((child) => child.containsLabel);
      const childIds = node.children.map((child) => child.structureId);
      const structure = `${node.type}/${node.params}/${node.only ?? ""}/${childIds}`;
      if (!structureIds.has(structure)) structureIds.set(structure, structureIds.size);
      node.structureId = structureIds.get(structure);
      node.groups = groupRepeats(node.children);
    };
    visitNode(root, null);
    this.initialPaths = selectInitialPaths(root);
    this.setFindings(this.findings);
  }

  /** Find a node by its path, label or long name. */
  findNode(name) {
    return this.nodes.get(name) ?? [...this.nodes.values()].find((node) => node.label === name || node.name === name);
  }

  /** Set each node's `severity` to the highest among the `findings` in its subtree. */
  setFindings(findings) {
    this.findings = findings;
    for (const node of this.nodes.values()) node.severity = null;
    for (const { module, severity } of findings) {
      for (const node of walkToRoot(this.nodes.get(module))) node.severity = getHigherSeverity(node.severity, severity);
    }
  }

  /** Return the nodes whose `search_text` contains every word of `query`, and their ancestors. */
  searchNodes(query) {
    const words = query.toLowerCase().split(/\s+/);
    const matches = new Set();
    for (const node of this.nodes.values()) {
      if (!words.every((word) => node.search_text.includes(word))) continue;
      for (let current = node; current && !matches.has(current); current = current.parent) matches.add(current);
    }
    return matches;
  }

  /**
   * Return the rows from top to bottom. Each has a `node`, or a `group` if it is a repeat group's toggle.
   *
   * `overrides` maps a row's ID to whether it is expanded. Any other row is expanded if it has `defaultExpanded`, or
   * outside a search if it contains `selectedNode`.
   */
  getRows(query, selectedNode, overrides) {
    const idPrefix = query ? SEARCH_ID_PREFIX : "";
    const matches = query ? this.searchNodes(query) : null;
    const selectionPath = new Set(walkToRoot(selectedNode));
    const rows = [];

    // In a search, a node without a matching child starts collapsed, and expands to all its children.
    const hasMatchingChild = (node) => node.children.some((child) => matches?.has(child));
    const getChildEntries = (node) =>
      hasMatchingChild(node)
        ? node.children.filter((child) => matches.has(child)).map((child) => ({ node: child }))
        : node.groups.flatMap((group) => getGroupEntries(group, selectionPath, overrides, idPrefix));

    const addRow = (entry, depth, parent, siblingIndex, siblingCount) => {
      const { node } = entry;
      const row = { id: idPrefix + node?.path, ...entry, depth, parent, siblingIndex, siblingCount };
      rows.push(row);
      if (!node?.children.length) return;
      if (node.groups.length === 1 && node.children.length >= MIN_REPEAT_COUNT) row.repeatCount = node.children.length;
      row.defaultExpanded = matches ? hasMatchingChild(node) : this.initialPaths.has(node.path);
      row.containsSelection = !matches && node !== selectedNode && selectionPath.has(node);
      row.isExpanded = overrides.get(row.id) ?? (row.defaultExpanded || row.containsSelection);
      const childEntries = row.isExpanded ? getChildEntries(node) : [];
      childEntries.forEach((child, index) => addRow(child, depth + 1, row, index, childEntries.length));
    };
    if (!matches || matches.size) addRow({ node: this.root }, 0, null, 0, 1);
    return rows;
  }
}
