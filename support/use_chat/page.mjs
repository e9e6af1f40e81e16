// Stands in for a page: it runs the class inside useChat, on orders from standard input.
// Each line is the body of an async function, and each reply is a line of JSON.
import { createInterface } from "node:readline";

const [major] = process.argv.slice(2);
const ai = await import(`ai-${major}`);
const { Chat } = await import(`react-for-ai-${major}`);

const { lastAssistantMessageIsCompleteWithApprovalResponses: approved } = ai;
const { lastAssistantMessageIsCompleteWithToolCalls: replied } = ai;

const page = {
  ai,
  /** A page load, as in the guide. */
  async open(api, id, headers, transport = {}) {
    await page.chat?.stop();
    const { messages, running } = await (await fetch(`${api}/${id}/messages`, { headers })).json();
    if (messages.length) await ai.validateUIMessages({ messages });
    page.chat = new Chat({
      id,
      messages,
      transport: new ai.DefaultChatTransport({ api, headers, ...transport }),
      sendAutomaticallyWhen: (state) => approved(state) || replied(state),
    });
    return running;
  },
  async until(condition) {
    while (!condition()) await new Promise((resolve) => setTimeout(resolve, 5));
  },
  /** Waits for the request that `action` makes, or makes the SDK send. */
  async settle(action) {
    const { chat } = page;
    let began = false;
    const stop = chat["~registerStatusCallback"](() => (began = true));
    await action();
    await page.until(() => began && ["ready", "error"].includes(chat.status));
    stop();
  },
};

const AsyncFunction = (async () => {}).constructor;
for await (const line of createInterface({ input: process.stdin })) {
  try {
    const value = await new AsyncFunction("page", "chat", JSON.parse(line))(page, page.chat);
    const { messages, status, error } = page.chat ?? { messages: [], status: "ready" };
    console.log(JSON.stringify({ value, messages, status, error: error?.message }));
  } catch (error) {
    console.log(JSON.stringify({ thrown: error.stack }));
  }
}
process.exit();
