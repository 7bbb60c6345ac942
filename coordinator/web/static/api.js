// The HTTP and WebSocket client for the coordinator's API, and token storage.

const TOKEN_STORAGE_KEY = "gradchord-token";
const IDLE_TIMEOUT_SECONDS = 15;
const MAX_BACKOFF_SECONDS = 15;
const NORMAL_CLOSURE = 1000;

/** Fires `refused` when the token is rejected, and `connection` when `isDisconnected()` may have changed. */
export const events = new EventTarget();
const failedStreams = new Set();

export const isDisconnected = () => failedStreams.size > 0;
export const getToken = () => localStorage.getItem(TOKEN_STORAGE_KEY);
export const clearToken = () => localStorage.removeItem(TOKEN_STORAGE_KEY);

/** Accepts a token or a complete invite, which mail clients may have line-wrapped or quoted. */
export function saveToken(input) {
  const text = input.replace(/[\s\u00ad\u200b-\u200d]/g, "");
  const inviteSecret = /gradchord(?:\+lan)?:\/\/([0-9a-f]{32})@/i.exec(text)?.[1].toLowerCase();
  // A header cannot hold other characters, and no token has them.
  localStorage.setItem(TOKEN_STORAGE_KEY, inviteSecret ?? text.replace(/[^!-~]/g, "?"));
}

async function sendRequest(method, path, body) {
  const sentToken = getToken();
  const headers = {
    Authorization: `Bearer ${sentToken}`,
    ...(body && { "Content-Type": "application/json" }),
  };
  const response = await fetch(path, { method, headers, body: body && JSON.stringify(body) }).catch(() => {
    throw new Error("The coordinator is unreachable.");
  });
  if (response.ok) return response;
  // Only the metrics token gets 403 for a GET, and it cannot use the dashboard.
  const isRefused = response.status === 401 || (response.status === 403 && method === "GET");
  if (isRefused && sentToken === getToken()) events.dispatchEvent(new Event("refused"));
  const { detail } = await response.json().catch(() => ({}));
  throw new Error(detail ?? `The coordinator answered with status ${response.status}.`);
}

export const requestJson = async (method, path, body) => (await sendRequest(method, path, body)).json();
export const get = (path) => requestJson("GET", path);

/** The caller must revoke the URL. */
export const fetchBlobUrl = async (path) =>
  URL.createObjectURL(await (await sendRequest("GET", path)).blob());

/**
 * Opens a WebSocket, and reconnects after failures until `signal` aborts or the server closes it normally.
 * `query()` returns each attempt's parameters. A rejection from `onOpen` counts as a failure.
 */
export function openStream(path, { signal, onMessage, onOpen, query = () => ({}) }) {
  let socket, timer;
  let failureCount = 0;

  function setFailed(hasFailed) {
    failedStreams[hasFailed ? "add" : "delete"](connect);
    events.dispatchEvent(new Event("connection"));
  }

  function scheduleAction(action, seconds) {
    clearTimeout(timer);
    timer = setTimeout(action, seconds * 1000);
  }

  function closeSocket() {
    clearTimeout(timer);
    const oldSocket = socket;
    socket = null;
    if (!oldSocket) return;
    oldSocket.onmessage = oldSocket.onclose = null;
    // Browsers log an error for a socket that is closed while connecting.
    if (oldSocket.readyState === WebSocket.CONNECTING) oldSocket.onopen = () => oldSocket.close();
    else oldSocket.close();
  }

  function scheduleReconnect() {
    if (signal.aborted) return;
    closeSocket();
    setFailed(true);
    // Jitter keeps many clients from reconnecting simultaneously.
    scheduleAction(connect, Math.min(MAX_BACKOFF_SECONDS, 2 ** failureCount++) * (0.5 + Math.random() / 2));
  }

  function connect() {
    const scheme = location.protocol === "https:" ? "wss" : "ws";
    // Proxies and the browser's console log URLs, so the token travels as a subprotocol. The constructor
    // throws on characters that a subprotocol cannot hold, which only a mistyped token has.
    const subprotocols = ["gradchord", `bearer.${getToken()}`.replace(/[^\w-]/g, ".")];
    socket = new WebSocket(
      `${scheme}://${location.host}${path}?${new URLSearchParams(query())}`,
      subprotocols,
    );
    scheduleAction(scheduleReconnect, IDLE_TIMEOUT_SECONDS);
    socket.onopen = () => onOpen?.().catch(scheduleReconnect);
    socket.onmessage = ({ data }) => {
      failureCount = 0;
      setFailed(false);
      scheduleAction(scheduleReconnect, IDLE_TIMEOUT_SECONDS); // a dropped network produces no close event
      onMessage(JSON.parse(data));
    };
    socket.onclose = ({ code }) => {
      if (code === NORMAL_CLOSURE) {
        closeSocket();
        return setFailed(false);
      }
      scheduleReconnect();
      // A WebSocket does not report a rejected token, but an HTTP request does.
      get("/api/cluster/workers?limit=1").catch(() => {});
    };
  }

  if (signal.aborted) return;
  connect();
  signal.addEventListener("abort", () => {
    closeSocket();
    setFailed(false);
  });
}
