// Errors, and how they are put to a user.

export class LostError extends Error {
  constructor(message = "The connection to the server is lost.") {
    super(message);
  }
}

// From the error object of a reply. The codes are those of services/adapters/errors.py.
export class ServerError extends Error {
  constructor({ message, code }) {
    super(message);
    this.code = code;
  }
}

// Each of these may pass by itself, or once a key is entered.
const PASSING = {
  invalid_api_key: "The server needs a valid API key. Enter one at the top of the page.",
  model_not_found: "The server is no longer running this model.",
  rate_limit_exceeded: "The server is too busy at the moment.",
  unavailable: "The model is starting or stopping.",
  idle: "The connection to the server has stalled.",
};

export const mayPass = (error) => error instanceof LostError || error.code in PASSING;

// A sentence for the user. The server starts a message with the name of the field that it refuses. If `scope`
// has a control with that `name`, the control's label takes its place.
export function explain(error, scope = document) {
  if (error.code in PASSING) return PASSING[error.code];
  const text = error.message
    .replace(/^[\w.]+(?=[: ])/, (field) => {
      const label = scope.querySelector(`[name="${field}"]`)?.labels?.[0];
      return label?.firstChild.textContent.trim() || field;
    })
    .replace(/: (String|Input) should /, " should ");
  return text.charAt(0).toUpperCase() + text.slice(1) + (/[.!?…]$/.test(text) ? "" : ".");
}
