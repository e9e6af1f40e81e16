// What the shop adds to the chat, wherever it is shown. See `Page(script=)` in urls.py.

export default (chat) => {
  chat.renderTool("my_orders", ({ result }) => element("div", "order-cards", ...result.map(card)));
  chat.addEventListener("agent-event", ({ detail }) => {
    if (detail.type === "agent.tool_executed" && detail.outcome === "succeeded") refreshDetails();
  });
};

function card({ number, item, euros, status }) {
  const link = element(
    "a",
    "order-card",
    element("span", "item", item, element("small", "", `Order ${number} · €${euros}`)),
    element("span", `status ${status}`, status),
  );
  link.href = `/orders/${number}/`;
  return link;
}

/** A string among the children is added as text, so no data can become markup. */
function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

/** A refund or a cancellation changes the order's page, beside the chat. */
async function refreshDetails() {
  const details = document.querySelector("#details");
  if (!details) return;
  const text = await (await fetch(location.href)).text();
  const page = new DOMParser().parseFromString(text, "text/html");
  details.replaceChildren(...page.querySelector("#details").children);
}
