// The API client. It requests from the server or, in an exported report, reads the embedded responses.
import { boot, isReport } from "../state/boot.js";
import { getApiUrl } from "./urls.js";

/** A failed request. Its message is written for users; any other exception is a bug. */
export class ApiError extends Error {}

/** A request that did not reach the server, directly or through a proxy. Repeating it may succeed. */
export class ConnectionError extends ApiError {}

async function sendRequest(path, params) {
  const response = await fetch(getApiUrl(path, params)).catch(() => {
    throw new ConnectionError("Cannot connect to the server. Check that torchember serve is still running.");
  });
  if (response.ok) return response;
  if (response.headers.get("Content-Type")?.includes("json")) throw new ApiError((await response.json()).error);
  const ErrorClass = response.status >= 502 ? ConnectionError : ApiError;
  throw new ErrorClass(`The server returned HTTP ${response.status} ${response.statusText}.`);
}

const entriesByPath = Map.groupBy(boot.responses ?? [], ({ path }) => path);
const isXValueKey = (key) => key === "step" || key === "at";
// They do not select data: a report has one list of runs, one resolution, one page size and no updates.
const IGNORED_KEYS = new Set(["run", "points", "limit", "since", "unless"]);

/**
 * Find the report's entry for a request, or return undefined.
 *
 * An `exact` entry belongs to the exported view. It is used if, and only if, all parameters are equal.
 * Any other entry matches if each parameter that it lists equals the request's; an empty list matches an absent one.
 * The entry that lists the most parameters wins, then the one with the nearest x value (by default the latest).
 */
function findEmbeddedEntry(path, params) {
  const isEqual = (key, values = []) =>
    JSON.stringify([params[key] ?? []].flat().map(String)) === JSON.stringify(values);
  const entries = entriesByPath.get(decodeURIComponent(path)) ?? [];
  const hasEqualParams = (entry) =>
    Object.keys({ ...params, ...entry.params }).every(
      (key) => IGNORED_KEYS.has(key) || isEqual(key, entry.params[key]),
    );
  const exactEntry = entries.find((entry) => entry.exact && hasEqualParams(entry));
  if (exactEntry) return exactEntry;
  const isMatch = (entry) =>
    !entry.exact && Object.entries(entry.params).every(([key, values]) => isXValueKey(key) || isEqual(key, values));
  const countParams = (entry) => Object.keys(entry.params).length;
  const getDistance = (entry) => {
    const key = Object.keys(entry.params).find(isXValueKey);
    return key ? Math.abs(entry.params[key] - (params[key] ?? Number.MAX_SAFE_INTEGER)) : 0;
  };
  return entries.filter(isMatch).sort((a, b) => countParams(b) - countParams(a) || getDistance(a) - getDistance(b))[0];
}

/** Whether `fetchJson` has a response for this request. Always true with a server. */
export const hasResponse = (path, params = {}) => !isReport || !!findEmbeddedEntry(path, params);

/** Return the parsed response of the endpoint at `path`, which is relative to /api/. Throws ApiError. */
export async function fetchJson(path, params = {}) {
  if (!isReport) return (await sendRequest(path, params)).json();
  const entry = findEmbeddedEntry(path, params);
  if (!entry)
    throw new ApiError("This view is not in the exported file. Open the run with torchember serve to see it.");
  const response = JSON.parse(await window.readEmbeddedBlob(`response-${entry.id}`));
  if (entry.exact && response.error) throw new ApiError(response.error);
  return response;
}

export const fetchBlob = async (path, params) => (await sendRequest(path, params)).blob();
