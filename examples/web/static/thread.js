// A client for the ready routes. It knows nothing of the page, so copy it as it is.

const OUTCOMES = ["agent.completed", "agent.failed", "agent.suspended", "agent.cancelled"];
const SILENCE_MS = 20000; // four heartbeats
const ATTEMPTS = 8;

export const newId = () =>
  Array.from(crypto.getRandomValues(new Uint8Array(12)), (n) => n.toString(16).padStart(2, "0")).join("");

export class Refusal extends Error {
  constructor(status, { error, message }) {
    super(message);
    this.status = status;
    this.code = error;
  }
}

export class Thread {
  constructor(url) {
    this.url = url;
  }

  async request(route, { body, lastId, signal } = {}) {
    const headers = {};
    const token = document.cookie.match(/(?:^|; )csrftoken=([^;]+)/); // Django's
    if (token) headers["X-CSRFToken"] = token[1];
    if (body) headers["Content-Type"] = "application/json";
    if (lastId) headers["Last-Event-ID"] = lastId;
    const method = body ? "POST" : "GET";
    const response = await fetch(`${this.url}/${route}`, { method, headers, signal, body: JSON.stringify(body) });
    if (response.ok) return response;
    const message = `The server answered with status ${response.status}.`;
    throw new Refusal(response.status, await response.json().catch(() => ({ message })));
  }

  async json(route, body) {
    return (await this.request(route, { body })).json();
  }

  // Yields a run's events up to its outcome, across dropped connections. Once the server has
  // accepted a POST it is never sent again; before that, its request_id makes a repeat harmless.
  async *stream(route, body, onConnection = () => {}) {
    let lastId;
    for (let attempt = 0; ; attempt++) {
      const abort = new AbortController();
      let timer;
      const alive = () => {
        clearTimeout(timer);
        timer = setTimeout(() => abort.abort(), SILENCE_MS);
      };
      try {
        alive();
        const response = await this.request(route, { body, lastId, signal: abort.signal });
        if (response.status === 204) return;
        [route, body] = ["events", undefined];
        onConnection(true);
        for await (const { id, event } of frames(response, alive)) {
          if (event.type === "agent.disconnected") break;
          if (id) [lastId, attempt] = [id, 0];
          yield event;
          if (OUTCOMES.includes(event.type)) return;
        }
      } catch (error) {
        if (error instanceof Refusal && error.status <= 500) throw error;
      } finally {
        clearTimeout(timer);
        abort.abort();
      }
      if (attempt === ATTEMPTS) throw new Error("The server cannot be reached. Reload to go on.");
      onConnection(false);
      await new Promise((resolve) => setTimeout(resolve, Math.min(200 * 2 ** attempt, 5000)));
    }
  }
}

async function* frames(response, onRead) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    onRead();
    const blocks = (rest + read.value).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks) {
      const data = block.match(/^data: (.*)$/m);
      if (data) yield { id: block.match(/^id: (.*)$/m)?.[1], event: JSON.parse(data[1]) };
    }
  }
}
