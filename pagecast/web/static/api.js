// The client of the HTTP API.

const REQUEST_TIMEOUT_MS = 8000;

/**
 * Send a GET request to `api/{route}`, and return the decoded JSON.
 * @param {string} route
 * @param {Object} [parameters] - The query parameters.
 * @returns {Promise<Object>}
 * @throws {Error} The request failed or timed out. After an HTTP error, its `status` is the status code.
 */
export async function fetchApi(route, parameters = {}) {
  const url = `api/${route}?${new URLSearchParams(parameters)}`;
  const response = await fetch(url, { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
  if (!response.ok) throw Object.assign(new Error(route), { status: response.status });
  return response.json();
}
