// The expanded and collapsed rows of a tree, stored in the URL as the rows that differ from their default.
import { urlState } from "./url-state.js";

/** Create the accessors of the two URL parameters that list the IDs of the expanded and of the collapsed rows. */
export function createExpansionState(expandKey, collapseKey) {
  const listOtherIds = (key, isRemoved) => urlState.getAll(key).filter((id) => !isRemoved(id));

  /** Return the URL state patch that resets the rows for which `isRemoved(id)` is true to their default. */
  const getResetPatch = (isRemoved) => ({
    [expandKey]: listOtherIds(expandKey, isRemoved),
    [collapseKey]: listOtherIds(collapseKey, isRemoved),
  });

  return {
    /** Return a Map from each listed ID to whether its row is expanded. */
    getOverrides: () =>
      new Map([expandKey, collapseKey].flatMap((key) => urlState.getAll(key).map((id) => [id, key === expandKey]))),

    reset: (isRemoved) => urlState.set(getResetPatch(isRemoved), { replace: true }),

    /** Expand or collapse the rows `ids`. One is listed only if `isDefault(id)` is false for its new state. */
    setExpanded(ids, isExpanded, isDefault) {
      const patch = getResetPatch((id) => ids.includes(id));
      patch[isExpanded ? expandKey : collapseKey].push(...ids.filter((id) => !isDefault(id)));
      urlState.set(patch, { replace: true });
    },
  };
}
